# Jaeger v2, keeping traces in memory. Every endpoint is named, because Jaeger's own defaults are
# all interfaces. docs/backends.md lists the variables.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:JAEGER_OTLP_ADDRESS:-127.0.0.1:14317}
        max_recv_msg_size_mib: 32 # the Collector's largest batch

exporters:
  # No batching and no queue here, so that Jaeger acknowledges a span only once it is stored.
  jaeger_storage_exporter:
    trace_storage: main

extensions:
  jaeger_storage:
    backends:
      main:
        memory:
          max_traces: ${env:JAEGER_MAX_TRACES:-100000}
  jaeger_query:
    # Otherwise Jaeger sends traces of its own queries to port 4317, and on exit waits 10 s for that.
    enable_tracing: false
    storage:
      traces: main
    http:
      endpoint: ${env:JAEGER_UI_ADDRESS:-127.0.0.1:16686}
    grpc:
      endpoint: ${env:JAEGER_QUERY_ADDRESS:-127.0.0.1:16685}
    ui:
      config_file: ${env:JAEGER_UI_CONFIG:-}

service:
  extensions: [jaeger_storage, jaeger_query]
  telemetry:
    metrics:
      level: none # otherwise the Collector and Jaeger both take port 8888
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
