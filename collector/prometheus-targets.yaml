# The COLLECTOR_METRICS_ADDRESS of each Collector.
- targets: ["127.0.0.1:8889"]
