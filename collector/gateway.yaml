# Makes a Collector a sampling gateway. It is laid over collector.yaml:
#
#     otelcol-contrib --config collector.yaml --config gateway.yaml
#
# A notable span (failed, stalled, unfinished, timed out, slow on the GPU, a recompile, a hardware
# error, or with a scalar that is not finite) tends to arrive last, often after the sampler has judged
# its trace. So it takes a pipeline of its own, straight to the queue, and so do a process's records of
# its life. The sampler sees it too, in order to keep the rest of its trace, and that copy is then dropped.

processors:
  memory_limiter:
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-4096} # spans wait in memory for their verdict
  tail_sampling:
    decision_wait: ${env:GATEWAY_DECISION_WAIT:-30s}
    num_traces: ${env:GATEWAY_MAX_TRACES:-50000}
    # Late spans follow their trace's verdict, also once the trace has left memory.
    decision_cache:
      sampled_cache_size: 500000
      non_sampled_cache_size: 500000
    policies:
      - name: notable
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          # Not a numeric_attribute policy, which never matches a float.
          span: &notable
            - span.status.code == STATUS_CODE_ERROR
              or span.name == "otel_gpu.stall"
              or span.name == "otel_gpu.stopped"
              or span.name == "otel_gpu.hardware_error"
              or span.attributes["otel_gpu.role"] == "process"
              or span.attributes["otel_gpu.unfinished"] == true
              or span.attributes["gpu.unmeasured"] == "timeout"
              or span.attributes["torch.compile.reason"] != nil
              or span.attributes["gpu.elapsed_ms"] > ${env:GATEWAY_SLOW_MS:-5000}
              or span.attributes["training.nonfinite"] == true
      - name: share
        type: probabilistic
        probabilistic:
          sampling_percentage: ${env:GATEWAY_KEEP_PERCENT:-10}
  filter/drop_notable:
    error_mode: ignore
    trace_conditions: *notable
  filter/drop_ordinary:
    error_mode: ignore
    # The exact opposite of the condition above: a gap would lose spans, an overlap double them.
    trace_conditions:
      - not (span.status.code == STATUS_CODE_ERROR
        or span.name == "otel_gpu.stall"
        or span.name == "otel_gpu.stopped"
        or span.name == "otel_gpu.hardware_error"
        or span.attributes["otel_gpu.role"] == "process"
        or span.attributes["otel_gpu.unfinished"] == true
        or span.attributes["gpu.unmeasured"] == "timeout"
        or span.attributes["torch.compile.reason"] != nil
        or span.attributes["gpu.elapsed_ms"] > ${env:GATEWAY_SLOW_MS:-5000}
        or span.attributes["training.nonfinite"] == true)

connectors:
  forward: {}

service:
  pipelines:
    # The memory limit comes before the fork. A request that one branch took and the other refused
    # would be sent again, and doubled.
    traces:
      exporters: [forward]
    traces/notable:
      receivers: [forward]
      processors: [filter/drop_ordinary]
      exporters: [otlp_grpc]
    traces/sampled:
      receivers: [forward]
      processors: [tail_sampling, filter/drop_notable]
      exporters: [otlp_grpc]
