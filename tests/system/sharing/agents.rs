//! Cardinal's own agents on a shared model, under `cardinal run`.

use serde_json::{Value, json};

use crate::support::{
    USAGE, agent,
    client::{Client, answer, state, verdict},
    list,
    mcp::Mcp,
    process::{CARDINAL, KEY, Process, RUN, execute, scratch_dir, stderr, stdout},
    provider::{EVERY_API, Provider, Reply, Step, text},
    secret,
    shared_model::shared_model,
};

#[tokio::test]
async fn an_agent_uses_tools_and_sees_a_cut_through_every_api_and_both_ledgers_match_the_bill() {
    for api in EVERY_API {
        let (provider, server, dir) = (
            Provider::start().await,
            Mcp::start(&["echo"]).await,
            scratch_dir(),
        );

        let objects = [
            shared_model(
                "shared",
                api,
                &provider.url,
                json!({"reasoning": {"effort": "low"}}),
            ),
            agent(
                "helper",
                json!({"modelConfig": "cluster/shared", "tools": [{"server": {"name": "tools"}}]}),
            ),
            server.resource("tools", json!({})),
            secret("key", "value", KEY),
        ];
        std::fs::write(dir.path().join("agent.json"), list(&objects)).unwrap();
        let mut process = Process::spawn(dir.path(), &RUN);
        process.urls(2).await;
        let [proxy, helper] = ["cluster/shared", "helper"].map(|name| {
            let log = process.log();
            Client::new(
                log.split_once(&format!("{name} is at "))
                    .unwrap()
                    .1
                    .lines()
                    .next()
                    .unwrap(),
            )
        });
        provider.script([
            Reply::calls(&[("echo", json!({"word": "猫"}))]),
            Reply::answer(),
            Reply::of([text("Once"), Step::Stop("length"), Step::Close]),
        ]);
        let task = helper.send("Hi").await;
        assert!(
            state(&task) == "COMPLETED" && answer(&task) == "Hello, world.",
            "{api:?}: {task}"
        );
        assert_eq!(task["metadata"][USAGE]["totalTokens"], 220);
        assert_eq!(verdict(&helper.send("Hi").await).1, "OutputLimit", "{api:?}");
        for ledger in [proxy, helper] {
            assert_eq!(
                ledger.usage().await["totalTokens"],
                provider.billed_tokens(),
                "{api:?}"
            );
        }
    }
}

#[tokio::test]
async fn compile_checks_a_teams_folder_against_the_policy() {
    let check = async |input: &[Value]| {
        let folders = ["platform/models", "platform/tenants", "teams/sre"]
            .map(|it| format!("--filename=examples/repository/{it}"));
        let mut args = vec!["compile", "--shared-models-only", "-R", "-n", "sre", "-f", "-"];
        args.extend(folders.iter().map(String::as_str));
        execute(CARDINAL, &args, &list(input)).await
    };
    let compiled = stdout(&check(&[]).await);
    let children: Vec<Value> = serde_saphyr::from_multiple(&compiled).unwrap();
    let mut teams = children
        .iter()
        .filter(|child| child["metadata"]["namespace"] == "sre")
        .peekable();
    assert!(teams.peek().is_some() && teams.all(|child| !child.to_string().contains("api-key")));

    let own = Provider::start().await.model(EVERY_API[0], json!({}));
    for (input, why) in [
        (vec![own], "only shared models"),
        (
            vec![agent("mine", json!({"modelConfig": "cluster/missing"}))],
            "missing",
        ),
    ] {
        let output = check(&input).await;
        assert!(
            !output.status.success() && stderr(&output).contains(why),
            "{}",
            stderr(&output)
        );
    }
}
