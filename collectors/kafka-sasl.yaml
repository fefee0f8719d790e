# After kafka.yaml: signs in to the brokers with SASL. Add kafka-tls.yaml too, unless the network
# is private.

exporters:
  kafka:
    auth:
      sasl:
        mechanism: ${env:SHADOWLOOP_KAFKA_SASL_MECHANISM}
        username: ${env:SHADOWLOOP_KAFKA_USERNAME}
        password: ${env:SHADOWLOOP_KAFKA_PASSWORD}
