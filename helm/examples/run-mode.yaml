# To be laid over split.yaml or cloud.yaml: shadow workers that can confine a whole candidate.
# The profiles must be on the nodes; docs/operations/kubernetes.md says what they have to allow.
roles:
  shadow:
    pod:
      image: registry.example.com/support-shadow:v2
      containerSecurityContext:
        seccompProfile: {type: Localhost, localhostProfile: shadowloop.json}
        appArmorProfile: {type: Localhost, localhostProfile: shadowloop}
