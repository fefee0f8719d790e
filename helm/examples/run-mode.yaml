# To be laid over split.yaml or cloud.yaml: shadow workers whose image holds a whole candidate.
roles:
  shadow:
    pod:
      image: registry.example.com/support-shadow:v2
