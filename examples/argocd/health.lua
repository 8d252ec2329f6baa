-- Argo CD's health check for cardinal.dev's Agents, Budgets and ToolServers.
local status = obj.status or {}
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end

local function holds(name)
  return conditions[name] ~= nil and conditions[name].status == "True"
end

local ready = conditions.Ready
if ready == nil or status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "waiting for the controller" }
end

local health = "Progressing"
if holds("Stalled") then
  health = "Degraded"
elseif ready.reason == "ScaledToZero" or ready.reason == "Paused" or (holds("Ready") and holds("Suspended")) then
  health = "Suspended"
elseif holds("Ready") then
  health = "Healthy"
end
return { status = health, message = ready.message }
