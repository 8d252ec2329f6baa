//! Runs the A2A compatibility kit against the real runtime, store and bindings.
//!
//! The kit asks for a behaviour by the start of a message's id. Here that id joins the question, and
//! a scripted model acts on it. Only what no model can make a Cardinal agent say (a file, a data part
//! without a schema, a bare message) is put into the answer afterwards.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use cardinal::{
    a2a::{Error, Event, Part, PushConfig},
    bundle::{Bundle, Cards},
    http::Secrets,
    runtime::{Caller, Config, Runtime},
    server::{
        self, Authenticator, Server,
        methods::{Answer, Methods, Operation, Payload},
    },
    store::{Store, WhenLocked},
};
use futures::{FutureExt, TryFutureExt};
use serde_json::{Value, from_value, json};

use crate::support::{
    agent,
    process::Pod,
    provider::{Api, Provider, Reply, Step, text},
};

fn model(body: &bytes::Bytes) -> Reply {
    let request: Value = serde_json::from_slice(body).unwrap();
    let wish = request["messages"].as_array().unwrap().last().unwrap()["content"]
        .as_str()
        .unwrap();
    if wish.contains("tck-input-required") {
        return Reply::calls(&[("ask_user", json!({"questions": [{"question": "What next?"}]}))]);
    }
    let steps = match wish {
        _ if wish.contains("test-resubscribe") => vec![Step::Sleep(Duration::from_secs(4)), text("Done")],
        _ if wish.contains("chunked") => vec![text("chunk-1 "), text("chunk-2")],
        _ => vec![text("Generated text content")],
    };
    Reply::of([steps, vec![Step::Stop("stop"), Step::Close]].concat())
}

fn load(bundle: Bundle) -> Config {
    Config::load(
        bundle,
        String::new(),
        &Secrets {
            namespace: "default",
            read: &|_| None,
        },
        None,
        None,
    )
}

struct Scripted(Arc<Runtime>);

impl Scripted {
    /// The kit's receiver has a random port, and its other targets are kept on this machine.
    fn allow(&self, target: &mut PushConfig) {
        let mut bundle = self.0.config().bundle.clone();
        let allowed = &mut bundle.push_notifications.as_mut().unwrap().allowed_urls;
        match target.url.starts_with("http://localhost:") {
            true => allowed.push(from_value(json!(target.url)).unwrap()),
            false => target.url = allowed[0].to_string(),
        }
        self.0.reconfigure(load(bundle));
    }
}

#[async_trait]
impl Methods for Scripted {
    async fn call(&self, caller: Caller, mut operation: Operation, is_v03: bool) -> Result<Answer, Error> {
        let mut wish = String::new();
        if let Operation::AddPush(target) = &mut operation {
            self.allow(target);
        }
        if let Operation::Send(request) | Operation::Stream(request) = &mut operation {
            request
                .configuration
                .task_push_notification_config
                .iter_mut()
                .for_each(|it| self.allow(it));
            let message = &mut request.message;
            wish.clone_from(&message.message_id);
            // The kit sends the same message for different tasks, which would be a retry.
            message
                .metadata
                .insert("nonce".into(), uuid::Uuid::now_v7().to_string().into());
            if !message.parts.is_empty() {
                message.parts.push(Part::text(&wish));
            }
        }
        Ok(match self.0.tasks().call(caller, operation, is_v03).await? {
            Answer::Once(payload) => Answer::Once(payload.map_ok(move |it| reshape(it, &wish)).boxed()),
            stream => stream,
        })
    }
}

fn reshape(payload: Payload, wish: &str) -> Payload {
    let Payload::Event(Event::Task(mut task)) = payload else {
        return payload;
    };
    if wish.starts_with("tck-message-response") {
        return Payload::Event(Event::Message(
            task.message(vec![Part::text("Direct message response")]),
        ));
    }
    let parts = [
        (
            "tck-artifact-file-url",
            json!({"url": "https://example.com/output.txt", "mediaType": "text/plain", "filename": "output.txt"}),
        ),
        (
            "tck-artifact-file",
            json!({"raw": "dGNr", "mediaType": "text/plain", "filename": "output.txt"}),
        ),
        (
            "tck-artifact-data",
            json!({"data": {"key": "value", "count": 42}}),
        ),
    ];
    if let Some((_, part)) = parts.into_iter().find(|(prefix, _)| wish.starts_with(prefix)) {
        task.artifacts[0].parts = vec![from_value(part).unwrap()];
    }
    Payload::Event(Event::Task(task))
}

pub async fn run(kit: &str) {
    assert!(
        !kit.is_empty(),
        "name the kit's folder: make conformance KIT=PATH"
    );
    let (provider, listener) = (
        Provider::start().await,
        tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
    );
    provider.answer_with(model);
    let address = listener.local_addr().unwrap();
    let spec = json!({
        "askUser": true,
        "access": {"anonymous": true},
        "card": {"v03": false, "url": format!("http://{address}"), "grpcAddress": address},
        "pushNotifications": {"allowedUrls": [provider.url]},
    });
    let pod = Pod::prepare(&[provider.model(Api::OpenAI, json!({})), agent("helper", spec)]).await;
    let mut bundle: Bundle =
        serde_json::from_slice(&std::fs::read(pod.dir.path().join("bundle/bundle.json")).unwrap()).unwrap();
    bundle.cards = Cards {
        inside: bundle.cards.public.unwrap(),
        public: None,
        path_prefix: String::new(),
    };
    let store = Store::sqlite(&pod.dir.path().join("data"), WhenLocked::Fail).unwrap();
    let runtime = Runtime::start(store, load(bundle), None).await;
    let scripted = Server {
        methods: Box::new(Scripted(runtime.clone())),
        runtime,
        authenticator: Authenticator::Loopback,
    };
    tokio::spawn(server::serve(
        scripted,
        listener.into(),
        std::future::pending(),
        std::future::pending(),
    ));

    let mut command = std::process::Command::new(format!("{kit}/.venv/bin/python"));
    command.current_dir(kit).args([
        "run_tck.py",
        "--sut-host",
        &format!("http://{address}"),
        "--",
        "-rsx",
    ]);
    let status = tokio::task::spawn_blocking(move || command.status().unwrap())
        .await
        .unwrap();
    assert!(status.success(), "the kit reports failures");
}
