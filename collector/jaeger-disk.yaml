# Makes Jaeger keep traces on the local disk, in Badger. It is laid over jaeger.yaml:
#
#     JAEGER_DATA_DIR=... jaeger --config jaeger.yaml --config jaeger-disk.yaml

exporters:
  jaeger_storage_exporter:
    trace_storage: disk

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          ephemeral: false
          directories:
            keys: ${env:JAEGER_DATA_DIR}/keys
            values: ${env:JAEGER_DATA_DIR}/values
          ttl:
            spans: ${env:JAEGER_RETENTION:-72h}
  jaeger_query:
    storage:
      traces: disk
