# Values for prometheus-adapter's chart: the two metrics that Rondo's autoscaler reads.
rules:
  custom:
    - name:
        as: rondo_slot_use_ratio
      seriesQuery: rondo_slots{namespace!="", pod!=""}
      resources: &pods
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      # The fullest device counts: a GPU's pod also has a CPU device, which is mostly idle.
      metricsQuery: >-
        max by (<<.GroupBy>>) (rondo_slots_used{<<.LabelMatchers>>} / rondo_slots{<<.LabelMatchers>>})
    - name:
        as: rondo_queue_mean_seconds
      seriesQuery: rondo_queue_duration_seconds_count{namespace!="", pod!=""}
      resources: *pods
      # An idle pod has 0, not 0 / 0.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(rondo_queue_duration_seconds_sum{<<.LabelMatchers>>}[1m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(rondo_queue_duration_seconds_count{<<.LabelMatchers>>}[1m])), 0.001)
