groups:
  - name: cardinal
    rules:
      - alert: CardinalBudgetNearlySpent
        expr: max by (budget_namespace, budget, period, unit) (cardinal_budget_used / cardinal_budget_cap) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: >-
            Budget {{ $labels.budget_namespace }}/{{ $labels.budget }} has used {{ $value | humanizePercentage }}
            of its {{ $labels.unit }} for the {{ $labels.period }}.
      - alert: CardinalAgentBudgetNearlySpent
        expr: max by (agent_namespace, agent, period, unit) (cardinal_agent_budget_used / cardinal_agent_budget_cap) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: >-
            Agent {{ $labels.agent_namespace }}/{{ $labels.agent }} has used {{ $value | humanizePercentage }}
            of its {{ $labels.unit }} for the {{ $labels.period }}.
      - alert: CardinalCutAnswers
        expr: sum by (agent_namespace, agent) (increase(cardinal_unfinished_tasks_total{reason="OutputLimit"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Answers of Agent {{ $labels.agent_namespace }}/{{ $labels.agent }} are being cut off. Raise its
            ModelConfig's maxTokens.
      - alert: CardinalUnreportedCalls
        expr: sum by (agent_namespace, agent) (increase(cardinal_agent_unreported_calls_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: >-
            Calls of Agent {{ $labels.agent_namespace }}/{{ $labels.agent }} have ended without their usage, so
            the provider's bill may be above its totals.
      - alert: CardinalAgentNotReady
        expr: max by (agent_namespace, agent) (cardinal_agent_ready) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Agent {{ $labels.agent_namespace }}/{{ $labels.agent }} is not Ready. Its condition says why.
      - alert: CardinalAgentDegraded
        expr: max by (agent_namespace, agent) (cardinal_agent_degraded) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            Recent tasks of Agent {{ $labels.agent_namespace }}/{{ $labels.agent }} mostly fail. Its Degraded
            condition says why.
      - alert: CardinalAgentStorageLow
        expr: max by (agent_namespace, agent) (cardinal_agent_storage_low) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The volume of Agent {{ $labels.agent_namespace }}/{{ $labels.agent }} is over 80% full, and has not
            grown. Its StorageLow condition names the remedy.
      - alert: CardinalSharedModelNotReady
        expr: max by (shared_model) (cardinal_shared_model_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: ClusterModelConfig {{ $labels.shared_model }} is not Ready. Its condition says why.
      - alert: CardinalSharedModelDegraded
        expr: max by (shared_model) (cardinal_shared_model_degraded) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Recent calls of ClusterModelConfig {{ $labels.shared_model }} mostly fail. Its Degraded condition says why.
      - alert: CardinalHasNoLeader
        expr: absent(cardinal_controller_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No controller is leading. Edits reach no agent, and shares of Budgets are not topped up.
