//! A namespace whose Agents and plain workloads call the shared models.

use std::{cell::RefCell, collections::HashSet, rc::Rc, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use serde_json::{Value, json};

use super::MODELS;
use crate::support::{
    agent,
    client::{Client, message},
    cluster::Namespace,
    eventually, resource,
    shared_model::{chat, post},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

/// Each has one entry for each model.
struct Clients {
    agents: Vec<Client>,
    workloads: Vec<Client>,
}

pub struct Team {
    namespace: Namespace,
    tools: Value,
    clients: RefCell<Rc<Clients>>,
    /// The ids of the plain calls whose replies came whole.
    whole: RefCell<HashSet<String>>,
}

impl Team {
    pub async fn found(name: &str, tools: Value) -> Self {
        let namespace = Namespace::create(name).await;
        let clients = RefCell::new(Rc::new(settle(&namespace, &tools).await));
        Self {
            namespace,
            tools,
            clients,
            whole: RefCell::default(),
        }
    }

    pub async fn cap(&self, tokens: u64) {
        self.namespace
            .apply(&[resource(
                "Budget",
                "own",
                json!({"perMonth": {"tokens": tokens}}),
                json!({}),
            )])
            .await;
        self.namespace
            .kubectl("wait --for=condition=Ready budget/own --timeout=150s")
            .await;
    }

    pub async fn start_again(&self) {
        let name = &self.namespace.name;
        self.namespace
            .kubectl(&format!("delete namespace {name} --timeout=200s"))
            .await;
        let clients = settle(&Namespace::create(name).await, &self.tools).await;
        self.clients.replace(Rc::new(clients));
    }

    pub async fn delete_agents(&self) {
        self.namespace.kubectl("delete agents --all --timeout=200s").await;
    }

    pub fn has_seen_whole(&self, id: &str) -> bool {
        self.whole.borrow().contains(id)
    }

    /// One task of an Agent, or one plain call. It may fail.
    pub async fn take_turn(&self, mut rng: Rng) {
        let (clients, model, question) = (
            self.clients.borrow().clone(),
            rng.usize(..MODELS.len()),
            rng.u32(..),
        );
        let status = match rng.u8(..10) {
            0..3 => {
                let request = clients.agents[model].request("SendMessage", message(&question.to_string()));
                request
                    .timeout(REQUEST_TIMEOUT)
                    .send()
                    .await
                    .ok()
                    .map(|it| it.status().as_u16())
            }
            kind => self.call(&clients.workloads[model], question, kind == 9).await,
        };
        if !matches!(status, Some(200 | 402)) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// Calls until both models refuse it for its cap.
    pub async fn spend_the_rest(&self) {
        let clients = self.clients.borrow().clone();
        for workload in &clients.workloads {
            let batch = async || join_all((0..50).map(|_| self.call(workload, 1, false))).await;
            eventually("a spent cap", async || {
                batch().await.iter().all(|it| *it == Some(402)).then_some(())
            })
            .await;
        }
    }

    async fn call(&self, workload: &Client, question: u32, hangs_up: bool) -> Option<u16> {
        let id = uuid::Uuid::now_v7().to_string();
        let messages =
            json!([{"role": "system", "content": "-"}, {"role": "user", "content": question.to_string()}]);
        let request = post(
            workload,
            "/v1/chat/completions",
            &chat(json!({"messages": messages})),
        );
        let response = request
            .header("x-cardinal-task", &id)
            .timeout(REQUEST_TIMEOUT)
            .send()
            .await
            .ok()?;
        let status = response.status().as_u16();
        if !hangs_up && response.text().await.ok()?.ends_with("[DONE]\n\n") {
            self.whole.borrow_mut().insert(id);
        }
        Some(status)
    }
}

async fn settle(namespace: &Namespace, tools: &Value) -> Clients {
    let spec = |model| {
        let (tools, deployment) = (
            json!([{"server": {"name": "tools"}}]),
            json!({"drainTimeout": "2s"}),
        );
        json!({"systemMessage": "-", "modelConfig": format!("cluster/{model}"), "tools": tools, "storage": {"ephemeral": {}}, "deployment": deployment})
    };
    namespace
        .apply(&[
            tools.clone(),
            agent(MODELS[0], spec(MODELS[0])),
            agent(MODELS[1], spec(MODELS[1])),
        ])
        .await;
    let agent = async |name| {
        namespace.ready(name).await;
        namespace.client(name).await
    };
    Clients {
        agents: join_all(MODELS.map(agent)).await,
        workloads: join_all(MODELS.map(|model| namespace.model_client(model, "default"))).await,
    }
}
