groups:
  - name: tailcut
    rules:
      - record: tailcut:p95_seconds
        labels: {measure: queue_wait}
        expr: histogram_quantile(0.95, sum by (namespace, job, inference_service, pool, le) (rate(tailcut_queue_wait_seconds_bucket[5m])))
      - record: tailcut:p95_seconds
        labels: {measure: first_token}
        expr: histogram_quantile(0.95, sum by (namespace, job, inference_service, pool, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m])))
      - record: tailcut:p95_seconds
        labels: {measure: total}
        expr: histogram_quantile(0.95, sum by (namespace, job, inference_service, pool, le) (rate(gen_ai_server_request_duration_seconds_bucket[5m])))
      # Each request is judged by its own objective, so a tenant that may wait longer raises no alarm.
      - alert: TailcutObjectiveMissed
        expr: >-
          sum by (namespace, job, model, tenant) (rate(tailcut_tenant_objective_requests_total{outcome="late"}[5m]))
          > 0.05 * sum by (namespace, job, model, tenant) (rate(tailcut_tenant_objective_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of requests miss their objective. Run tailcut explain on the router's admin port."}
      # A percentile of finished waits is empty when nothing starts.
      - alert: TailcutQueueStuck
        expr: sum by (namespace, job, inference_service) (tailcut_waiting_requests) > 0 and sum by (namespace, job, inference_service) (tailcut_busy_slots) == 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Requests wait and none runs. See the InferenceService's conditions."}
      - alert: TailcutRequestsFailing
        expr: >-
          sum by (namespace, job, inference_service) (rate(tailcut_requests_total{ending=~"queue_full|shed|unavailable|worker_failed|internal_error"}[5m]))
          > 0.01 * sum by (namespace, job, inference_service) (rate(tailcut_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests are refused or fail."}
      # A name that no longer exists belongs to no service, so this is by router.
      - alert: TailcutModelNotFound
        expr: >-
          sum by (namespace, job) (increase(tailcut_requests_total{ending="not_found"}[2m])) > 10
          and sum by (namespace, job) (rate(tailcut_requests_total{ending="not_found"}[2m]))
          > 0.01 * sum by (namespace, job) (rate(tailcut_requests_total[2m]))
        labels: {severity: critical}
        annotations: {summary: "Clients call a name that is not served. If a rollout ended it, put it in spec.servedNames."}
