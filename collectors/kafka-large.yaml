# After kafka.yaml: lets single spans of up to 16 MB through, such as prompts with images.
# First give both topics max.message.bytes=16777216, or the broker refuses what is larger than its
# own limit, and that is lost.

exporters:
  kafka:
    timeout: 20s
    producer:
      max_message_bytes: 16500000
    sending_queue:
      batch:
        max_size: 16000000
