# Prometheus rules for otel_gpu's metrics. They expect an export at least once a minute, the default.

groups:
  - name: otel-gpu
    rules:
      # The processes that are alive. The Collector serves an ended process's last values for five more minutes.
      - record: instance:otel_gpu_heartbeats:changes3m
        expr: max by (job, instance) (changes(otel_gpu_heartbeat_seconds[3m])) > 0

      - record: instance:otel_gpu_training_waiting:ratio_rate5m
        expr: >
          sum by (job, instance, training_run_id, distributed_rank)
            (rate(otel_gpu_training_time_seconds_total{state="waiting"}[5m]))
          / (sum by (job, instance, training_run_id, distributed_rank)
            (rate(otel_gpu_training_time_seconds_total[5m])) > 0)

      # PyTorch gives its cache back when it must, but not a CUDA graph's pool, whose memory no peak shows.
      - record: instance_device:otel_gpu_memory_own:bytes
        expr: >
          (
            otel_gpu_memory_peak_bytes + on (job, instance, distributed_rank, gpu_device) otel_gpu_memory_pooled_bytes
            <= on (job, instance, distributed_rank, gpu_device) otel_gpu_memory_reserved_bytes
          )
          or on (job, instance, distributed_rank, gpu_device) (
            otel_gpu_memory_reserved_bytes and on (job, instance, distributed_rank, gpu_device) otel_gpu_memory_pooled_bytes
            and on (job, instance, distributed_rank, gpu_device) otel_gpu_memory_peak_bytes
          )
          or on (job, instance, distributed_rank, gpu_device) otel_gpu_memory_peak_bytes

      # What others hold on the card counts too.
      - record: instance_device:otel_gpu_memory_needed:ratio
        expr: >
          (
            instance_device:otel_gpu_memory_own:bytes + on (job, instance, distributed_rank, gpu_device) clamp_min(
              hw_gpu_memory_usage_bytes
              - on (job, instance, distributed_rank, gpu_device) otel_gpu_memory_reserved_bytes, 0)
            or on (job, instance, distributed_rank, gpu_device) instance_device:otel_gpu_memory_own:bytes
          ) / on (job, instance, distributed_rank, gpu_device) otel_gpu_memory_limit_bytes

      # The Collector still serves it, so it is the process that has stopped exporting, with no record of its end.
      - record: instance:otel_gpu_process:vanished
        expr: >
          max by (job, instance, distributed_rank) (otel_gpu_process_running) == 1
          and on (job, instance) otel_gpu_heartbeat_seconds == otel_gpu_heartbeat_seconds offset 3m

      # It names no rank: when one is stuck, all the others stand still too. Five minutes leave time for
      # an export and a scrape before NCCL's default timeout of ten ends the job.
      - alert: JobStalled
        expr: >
          min by (job, training_run_id) (
            otel_gpu_training_inactive_seconds and on (job, instance) instance:otel_gpu_heartbeats:changes3m
          ) > 300
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.job }} (run {{ $labels.training_run_id }}) is alive, but has finished no step or other
            span for {{ $value | humanizeDuration }}.
          description: Its traces say where each rank stands, and otel-gpu report reads them.

      # Ranks that synchronize take equally long, and the late one waits least. The median keeps one rank
      # with little to do from making all the others look late. A rank that sheds spans undercounts its waits.
      - alert: RankFallsBehind
        expr: >
          quantile by (job, training_run_id) (0.5, instance:otel_gpu_training_waiting:ratio_rate5m)
          - on (job, training_run_id) group_right instance:otel_gpu_training_waiting:ratio_rate5m > 0.1
          and on (job, instance) instance:otel_gpu_heartbeats:changes3m
          unless on (job, instance) increase(otel_gpu_spans_dropped_total{reason="backlog"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.distributed_rank }} of {{ $labels.job }} holds the others up: the median rank spends
            {{ $value | humanizePercentage }} more of its time waiting.
          description: otel-gpu report says in which span it loses the time.
          host: &host >-
            {{ with printf "target_info{job=%q,instance=%q}" $labels.job $labels.instance
            | printf "last_over_time(%s[1h])" | query }}{{ . | first | label "host_name" }}{{ end }}

      # It lasts beyond the five minutes for which the Collector serves the process, unless that speaks again.
      - alert: ProcessVanished
        expr: >
          max_over_time(instance:otel_gpu_process:vanished[15m])
          unless on (job, instance) instance:otel_gpu_heartbeats:changes3m
          unless on (job, instance) min_over_time(otel_gpu_process_running[15m]) == 0
        labels:
          severity: critical
        annotations:
          summary: >-
            A process of {{ $labels.job }}{{ with $labels.distributed_rank }} (rank {{ . }}){{ end }} stopped
            exporting, and recorded no exit.
          description: Read the scheduler's log and the host's kernel log. otel-gpu report says where it was.
          host: *host

      - alert: GpuMemoryNearLimit
        expr: >
          instance_device:otel_gpu_memory_needed:ratio > 0.95
          and on (job, instance) instance:otel_gpu_heartbeats:changes3m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the memory of {{ $labels.gpu_device }} is in use at the peaks of
            {{ $labels.job }}.
          description: The dashboard shows the peak of each span, and what other processes hold on the card.
          host: *host

      # A busy card at its power cap is healthy. If the cap makes one rank late, RankFallsBehind says so.
      - alert: GpuThrottled
        expr: >
          max by (job, instance, distributed_rank, gpu_device, hw_id, reason)
            (avg_over_time(otel_gpu_throttled{reason!="power_cap"}[5m])) > 0.5
          and on (job, instance) instance:otel_gpu_heartbeats:changes3m
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.gpu_device }} of {{ $labels.job }} is slowed by {{ $labels.reason }}."
          description: Check the cooling and the power supply of {{ $labels.hw_id }}.
          host: *host

      # These two also fire for a process that has just ended, which the error may have caused. A counter can
      # be above 0 when it is first seen, which increase() misses. The Xids left out are a program's own faults.
      - alert: GpuHardwareError
        expr: >
          max by (job, instance, distributed_rank, gpu_device, hw_id, error_type) (
            increase(hw_errors_total{hw_type="gpu", error_type!~"corrected_ecc|xid_(13|31|43|45|68)"}[15m]) > 0
            or max_over_time(hw_errors_total{hw_type="gpu", error_type!~"corrected_ecc|xid_(13|31|43|45|68)"}[15m]) > 0
              unless last_over_time(hw_errors_total[1h] offset 15m)
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.gpu_device }} of {{ $labels.job }} reported {{ $labels.error_type }}."
          description: See the host's kernel log for {{ $labels.hw_id }}.
          host: *host

      - alert: SpansLost
        expr: >
          sum by (job, reason) (
            increase(otel_gpu_spans_dropped_total[15m]) > 0
            or max_over_time(otel_gpu_spans_dropped_total[15m]) > 0
              unless last_over_time(otel_gpu_spans_dropped_total[1h] offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} lost spans in the last 15 minutes: {{ $labels.reason }}."
          description: Its traces have gaps. Run otel-gpu doctor with the program's environment.

  # For processes that do not train. A request and the spans inside it can each raise an alert.
  - name: otel-gpu-services
    rules:
      - record: instance_span:otel_gpu_calls:rate5m
        expr: >
          sum by (job, instance, span_name) (rate(otel_gpu_span_duration_seconds_count{span_name!~"gc|otel_gpu.*"}[5m]))
          unless on (job, instance) otel_gpu_training_inactive_seconds

      # Calls that fail often fail at once, and would make a broken replica look like the fastest.
      - record: instance_span:otel_gpu_call_seconds:mean5m
        expr: >
          sum by (job, instance, span_name) (rate(otel_gpu_span_duration_seconds_sum{error_type=""}[5m]))
          / (sum by (job, instance, span_name) (rate(otel_gpu_span_duration_seconds_count{error_type=""}[5m])) > 0.1)
          and instance_span:otel_gpu_calls:rate5m

      - record: job_span:otel_gpu_call_seconds:p95_5m
        expr: >
          histogram_quantile(0.95, sum by (job, span_name, le) (rate(otel_gpu_span_duration_seconds_bucket{error_type=""}[5m])))
          and sum by (job, span_name) (instance_span:otel_gpu_calls:rate5m) > 0.2

      - alert: RequestsFail
        expr: >
          (sum by (job, span_name) (rate(otel_gpu_span_duration_seconds_count{error_type!=""}[5m])) > 0.01)
          / sum by (job, span_name) (instance_span:otel_gpu_calls:rate5m) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls of {{ $labels.span_name }} fail in {{ $labels.job }}."
          description: otel-gpu report names the error, its span and when it began.

      # The seconds that calls wait in each second are the number that are waiting.
      - alert: RequestsQueue
        expr: >
          instance_span:otel_gpu_call_seconds:mean5m{span_name="queue"} > 1
          and instance_span:otel_gpu_call_seconds:mean5m * instance_span:otel_gpu_calls:rate5m > 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Requests to {{ $labels.job }} wait {{ $value | humanizeDuration }} for their turn."
          description: otel-gpu report says whether too many arrive, or a few long ones hold the others up.
          host: *host

      - alert: LatencyRose
        expr: >
          (job_span:otel_gpu_call_seconds:p95_5m{span_name!="queue"} > 0.05)
          / quantile_over_time(0.5, job_span:otel_gpu_call_seconds:p95_5m[6h] offset 15m) > 2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The p95 of {{ $labels.span_name }} in {{ $labels.job }} is {{ $value | printf "%.1f" }} times that of the
            last hours.
          description: otel-gpu report says where the time goes, and whether a version or larger inputs explain it.

      # Ranks of one replica differ in their work, and are not compared.
      - alert: ReplicaSlow
        expr: >
          (instance_span:otel_gpu_call_seconds:mean5m{span_name!="queue"} > 0.02)
          / on (job, span_name) group_left quantile by (job, span_name) (0.25, instance_span:otel_gpu_call_seconds:mean5m) > 2
          unless on (job, instance) otel_gpu_heartbeat_seconds{distributed_rank!~"0?"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            On one replica of {{ $labels.job }}, {{ $labels.span_name }} takes {{ $value | printf "%.1f" }} times as
            long as on the faster ones.
          description: Look at its card, its neighbours on the host and its settings.
          host: *host

      - alert: EventLoopBlocked
        expr: >
          sum by (job, instance) (rate(otel_gpu_span_duration_seconds_sum{span_name="otel_gpu.blocked_loop"}[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "An event loop of {{ $labels.job }} stands still for {{ $value | humanizePercentage }} of the time."
          description: otel-gpu report names the function that blocks it.
          host: *host
