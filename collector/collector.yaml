# The OpenTelemetry Collector: OTLP in, traces out through a queue on disk, metrics served to
# Prometheus. docs/backends.md lists the variables.

receivers:
  otlp:
    protocols:
      # 32 MiB. Over the limit the SDK loses its whole batch, and gRPC's default is only 4 MiB.
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ADDRESS:-127.0.0.1:4317}
        max_recv_msg_size_mib: 32
      http:
        endpoint: ${env:COLLECTOR_HTTP_ADDRESS:-127.0.0.1:4318}
        max_request_body_size: 33554432

processors:
  # No batch processor: it would acknowledge spans before they are on disk. The queue batches.
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-1024}

exporters:
  otlp_grpc:
    endpoint: ${env:COLLECTOR_EXPORT_TO:-127.0.0.1:14317}
    tls:
      insecure: true
    timeout: 30s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 5s
      max_elapsed_time: 0s # never give up
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: ${env:COLLECTOR_QUEUE_BYTES:-1000000000}
      batch:
        sizer: bytes
        flush_timeout: 200ms
        min_size: 500000
        # A span over this size is accepted and then dropped, so it equals what the receivers take.
        # The next hop must take as much: Jaeger and a gateway do.
        max_size: ${env:COLLECTOR_BATCH_BYTES:-33554432}
  prometheus:
    endpoint: ${env:COLLECTOR_METRICS_ADDRESS:-127.0.0.1:8889}
    enable_open_metrics: true # exemplars need this format

extensions:
  health_check:
    endpoint: ${env:COLLECTOR_HEALTH_ADDRESS:-127.0.0.1:13133}
  file_storage:
    directory: ${env:COLLECTOR_QUEUE_DIR:-otel-queue}
    create_directory: true
    # Gives the disk space back after an outage.
    compaction:
      directory: ${env:COLLECTOR_QUEUE_DIR:-otel-queue}
      on_rebound: true

service:
  extensions: [health_check, file_storage]
  telemetry:
    metrics:
      level: none # otherwise the Collector and Jaeger both take port 8888
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
