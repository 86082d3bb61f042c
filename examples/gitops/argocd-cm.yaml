# Teaches Argo CD the health of Tailcut's resources:
#   kubectl -n argocd patch configmap argocd-cm --patch-file examples/gitops/argocd-cm.yaml
data:
  resource.customizations.health.serving.tailcut.dev_InferenceService: &health |
    local status = obj.status or {}
    local found = {}
    for _, condition in ipairs(status.conditions or {}) do found[condition.type] = condition end
    local rollout, ready = found.Progressing, found.Ready
    if status.observedGeneration ~= obj.metadata.generation or rollout == nil or ready == nil then
      return {status = "Progressing", message = "waiting for the operator"}
    end
    local health = {Running = "Progressing", Held = "Suspended", Failed = "Degraded"}
    if health[rollout.reason] then return {status = health[rollout.reason], message = rollout.message} end
    return {status = ready.status == "True" and "Healthy" or "Degraded", message = ready.message}
  resource.customizations.health.serving.tailcut.dev_InferenceEndpoint: *health
