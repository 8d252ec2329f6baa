//! A shared model's pod on this machine, with the test in the controller's place.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    client::Client,
    eventually,
    process::{Pod, Process},
    provider::{Api, Provider},
    resource,
};

/// A ClusterModelConfig for every namespace.
pub fn shared_model(name: &str, api: Api, url: &str, extra: Value) -> Value {
    let mut spec = api.spec(url);
    spec["namespaceSelector"] = json!({});
    resource("ClusterModelConfig", name, spec, extra)
}

/// OpenAI's request for a stream, with the fields of `extra` laid over it.
pub fn chat(extra: Value) -> Value {
    let request = json!({"model": "any", "stream": true, "messages": [{"role": "user", "content": "Hi"}]});
    resource("", "", request, extra)["spec"].take()
}

pub fn post(client: &Client, path: &str, body: &Value) -> reqwest::RequestBuilder {
    let request = client.http.post(format!("{}{path}", client.url)).json(body);
    request.bearer_auth(client.token.as_deref().unwrap_or_default())
}

/// `cluster/shared`. The namespaces `free` and `other` are under no Budget, and `capped` is under `team`.
pub struct SharedModel {
    pub provider: Provider,
    pub process: Process,
    pub controller: Client,
    pub pod: Pod,
}

impl SharedModel {
    pub async fn start(api: Api, extra: Value) -> Self {
        Self::with_database(api, extra, "").await
    }

    pub async fn with_database(api: Api, mut extra: Value, url: &str) -> Self {
        let provider = Provider::start().await;
        if api != Api::Bedrock {
            extra["apiKeySecretRef"] = json!({"name": "key", "key": "value"});
        }
        let pod = Pod::prepare(&[shared_model("shared", api, &provider.url, extra)]).await;
        pod.mount("secrets/database/uri", url);
        let mut process = pod.spawn("60");
        let token = pod.issuer.token(
            "cardinal-system:cardinal",
            "cardinal.dev/cardinal-system/model.shared/report",
        );
        let controller = Client::new(&process.url().await).with_token(token);
        let model = Self {
            provider,
            process,
            controller,
            pod,
        };
        let tenant = |budgets: &[&str]| {
            let agents = json!({"helper": [{"name": "helper", "labels": {}, "budgets": budgets}]});
            json!({"createdAt": Timestamp::now() - SignedDuration::from_mins(1), "budgets": budgets, "agents": agents})
        };
        let directory = json!({
            "budgets": {"team": {"id": "team", "name": "team"}},
            "namespaces": {"free": tenant(&[]), "other": tenant(&[]), "capped": tenant(&["team"])},
        });
        model.tell("/directory", directory).await;
        model
    }

    /// Kills the process, and starts another on the same store.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = self.pod.spawn("60");
        self.controller.url = self.process.url().await;
        eventually("the stored directory", async || {
            self.controller.get("/readyz").await.error_for_status().ok()
        })
        .await;
    }

    /// Gives it all of a cap on this month's tokens.
    pub async fn grant(&self, tokens: u64) {
        let month = cardinal::accounting::utc_day(Timestamp::now()).first_of_month();
        let share = json!({"pot": {"span": "perMonth", "unit": "tokens", "date": month}, "limit": tokens, "isLast": true});
        let grant = json!({"version": tokens, "shares": [share]});
        self.tell(
            "/grant",
            json!({"storeId": self.report().await["storeId"], "budget": "team", "grant": grant}),
        )
        .await;
    }

    /// `account` is `NAMESPACE:NAME`.
    pub fn caller(&self, account: &str) -> Client {
        self.controller
            .with_token(self.pod.issuer.token(account, "models.cardinal.dev/shared"))
    }

    pub async fn report(&self) -> Value {
        let mut reports = cardinal::http::Events::new(
            self.controller.get("/report").await,
            std::time::Duration::from_secs(150),
            64 << 20,
        );
        serde_json::from_str(&reports.next().await.unwrap().unwrap()).unwrap()
    }

    /// Its totals, once no call runs.
    pub async fn usage(&self) -> Value {
        eventually("the calls to end", async || {
            (self.report().await["workingTasks"] == 0).then_some(())
        })
        .await;
        self.controller.usage().await
    }

    async fn tell(&self, path: &str, body: Value) {
        let response = post(&self.controller, path, &body).send().await.unwrap();
        assert!(
            response.status().is_success(),
            "{}",
            response.text().await.unwrap()
        );
    }
}
