# After kafka.yaml: speaks TLS to the brokers. With no CA file, the system's authorities are
# trusted. The certificate and key are for brokers that ask the client for one.

exporters:
  kafka:
    tls:
      insecure: false
      ca_file: ${env:SHADOWLOOP_KAFKA_CA_FILE:-}
      cert_file: ${env:SHADOWLOOP_KAFKA_CERT_FILE:-}
      key_file: ${env:SHADOWLOOP_KAFKA_KEY_FILE:-}
