//! The program under test, as a laptop and as a pod would run it.

use std::{
    fs,
    io::Write,
    ops::Deref,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    agent,
    client::Client,
    clock::Clock,
    issuer::Issuer,
    list,
    provider::{Api, Provider},
};

pub const KEY: &str = "sk-very-secret\n";
/// The benchmarks name the build that is shipped.
pub const CARDINAL: &str = match option_env!("CARDINAL_PROGRAM") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_cardinal"),
};

/// On the build's disk, as the system's temporary folder may be in memory, where fsync is free.
pub fn scratch_dir() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A path among the things that `scripts/install-tools` installs.
pub fn tool(path: &str) -> String {
    format!(
        "{}/{path}",
        std::env::var("CARDINAL_TOOLS").expect("this needs the tools; use `make test`")
    )
}

/// Runs a command to its end, without blocking the test's other tasks.
pub async fn execute(program: &str, args: &[&str], input: &str) -> Output {
    let mut command = Command::new(program);
    command.envs(super::cluster::given_kubeconfig().map(|path| ("KUBECONFIG", path)));
    command
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let (mut child, input) = (command.spawn().unwrap(), input.to_owned());
    let mut pipe = child.stdin.take().unwrap();
    std::thread::spawn(move || pipe.write_all(input.as_bytes()));
    tokio::task::spawn_blocking(|| child.wait_with_output().unwrap())
        .await
        .unwrap()
}

pub fn stdout(output: &Output) -> String {
    assert!(output.status.success(), "{}", stderr(output));
    String::from_utf8(output.stdout.clone()).unwrap()
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8(output.stderr.clone()).unwrap()
}

pub fn signal(pid: u32, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -{name} {pid}")])
            .status()
            .unwrap()
            .success()
    );
}

/// A server process, killed when dropped.
pub struct Process {
    pub child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(dir: &Path, args: &[&str]) -> Self {
        Self::with_env(dir, args, &[])
    }

    pub fn with_env(dir: &Path, args: &[&str], env: &[(&str, &str)]) -> Self {
        let mut command = Command::new(CARDINAL);
        command.args(args).envs(env.iter().copied());
        Self::of(command, dir)
    }

    pub fn of(mut command: Command, dir: &Path) -> Self {
        let (file, log) = tempfile::NamedTempFile::new_in(dir).unwrap().keep().unwrap();
        command
            .current_dir(dir)
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self {
            child: command.spawn().unwrap(),
            log,
        }
    }

    pub fn adopt(child: Child) -> Self {
        Self {
            child,
            log: PathBuf::new(),
        }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// Waits for the process to say where it listens.
    pub async fn url(&mut self) -> String {
        self.urls(1).await.remove(0)
    }

    pub async fn urls(&mut self, count: usize) -> Vec<String> {
        let address = regex::Regex::new(r#"(?:is at http://|"address":")(127\.0\.0\.1:\d+)["\n]"#).unwrap();
        loop {
            let urls: Vec<_> = address
                .captures_iter(&self.log())
                .map(|found| format!("http://{}", &found[1]))
                .collect();
            if urls.len() >= count {
                return urls;
            }
            assert!(
                self.child.try_wait().unwrap().is_none(),
                "it exited: {}",
                self.log()
            );
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    pub fn terminate(&self) {
        signal(self.child.id(), "TERM");
    }

    /// Asks it to stop, and waits until it has.
    pub async fn stop(&mut self) {
        self.terminate();
        super::eventually("it to exit", async || self.child.try_wait().unwrap()).await;
    }

    /// Also the processes that it started.
    pub fn kill(&mut self) {
        let is_running = self.child.try_wait().unwrap().is_none();
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.child.id()))
            .ok()
            .filter(|ids| is_running && !ids.is_empty());
        let _ = self.child.kill();
        self.child.wait().unwrap();
        if let Some(ids) = children {
            let _ = Command::new("sh")
                .args(["-c", &format!("kill -KILL {ids}")])
                .output();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// `cardinal run`, with the Agent `helper` on a scripted provider.
pub struct Laptop {
    pub provider: Provider,
    pub process: Process,
    client: Client,
    pub dir: TempDir,
}

pub const RUN: [&str; 8] = [
    "run",
    "--exec",
    "-f",
    "agent.json",
    "--port",
    "0",
    "--data",
    "data",
];

impl Laptop {
    pub async fn start(api: Api, model: Value) -> Self {
        Self::with(api, model, json!({}), &[]).await
    }

    pub async fn with(api: Api, model: Value, spec: Value, others: &[Value]) -> Self {
        let (provider, dir) = (Provider::start().await, scratch_dir());
        fs::write(
            dir.path().join("agent.json"),
            list(
                &[
                    &[
                        provider.model(api, model),
                        agent("helper", spec),
                        super::secret("key", "value", KEY),
                    ],
                    others,
                ]
                .concat(),
            ),
        )
        .unwrap();
        let mut process = Process::spawn(dir.path(), &RUN);
        Self {
            provider,
            client: Client::new(&process.url().await),
            process,
            dir,
        }
    }

    pub async fn plain() -> Self {
        Self::start(Api::OpenAI, json!({})).await
    }

    /// Kills the process and starts another on the same data.
    pub async fn restart(&mut self) {
        self.restart_with(&[]).await;
    }

    pub async fn restart_with(&mut self, env: &[(&str, &str)]) {
        self.process.kill();
        self.process = Process::with_env(self.dir.path(), &RUN, env);
        self.client = Client::new(&self.process.url().await);
    }

    /// Restarts on a clock that can be stepped.
    pub async fn clock(&mut self) -> Clock {
        let (clock, env) = (Clock::install(self.dir.path()).await, Clock::env(self.dir.path()));
        self.restart_with(&env.each_ref().map(|(name, value)| (*name, &**value)))
            .await;
        clock
    }

    /// The tokens that this month's caps have been charged. It restarts the process.
    pub async fn charged(&mut self) -> u64 {
        let select = "SELECT coalesce(meters ->> '$.month.spent.tokens', 0) FROM meters";
        let tokens: i64 = self.database().query_one(select, [], |row| row.get(0)).unwrap();
        self.restart().await;
        tokens as u64
    }

    /// What its tasks and books take in the database. It restarts the process.
    pub async fn stored_bytes(&mut self) -> u32 {
        let select = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        let bytes = self.database().query_one(select, [], |row| row.get(0)).unwrap();
        self.restart().await;
        bytes
    }

    /// Restarts with some text of the manifests replaced.
    pub async fn edit(&mut self, old: &str, new: &str) {
        let path = self.dir.path().join("agent.json");
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old, new)).unwrap();
        self.restart().await;
    }

    /// Kills the process and opens its database.
    pub fn database(&mut self) -> rusqlite::Connection {
        self.process.kill();
        rusqlite::Connection::open(self.dir.path().join("data/default/helper/cardinal.db")).unwrap()
    }
}

impl Deref for Laptop {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// The files and the API server that `cardinal serve` has in a pod, for the Agent `default/helper`.
pub struct Pod {
    pub issuer: Issuer,
    pub dir: TempDir,
}

impl Pod {
    pub async fn prepare(objects: &[Value]) -> Self {
        let dir = scratch_dir();
        let pod = Self {
            issuer: Issuer::start(dir.path()).await,
            dir,
        };
        pod.mount("secrets/key/value", KEY);
        pod.mount_bundle(objects).await;
        pod
    }

    pub async fn mount_bundle(&self, objects: &[Value]) {
        self.mount_compiled(&[], objects).await;
    }

    pub async fn mount_compiled(&self, flags: &[&str], objects: &[Value]) {
        let compiled = stdout(
            &execute(
                CARDINAL,
                &[&["compile", "-f", "-"], flags].concat(),
                &list(objects),
            )
            .await,
        );
        let children: Vec<Value> = serde_saphyr::from_multiple(&compiled).unwrap();
        self.mount(
            "bundle/bundle.json",
            children[0]["data"]["bundle.json"].as_str().unwrap(),
        );
        let deployment = children
            .iter()
            .find(|child| child["kind"] == "Deployment")
            .unwrap();
        let args = deployment["spec"]["template"]["spec"]["containers"][0]["args"]
            .as_array()
            .unwrap();
        let flags: Vec<_> = args[2..].iter().map(|flag| flag.as_str().unwrap()).collect();
        self.mount("flags", &flags.join("\n"));
    }

    /// Replaces a file in one step, as the kubelet does.
    pub fn mount(&self, path: &str, content: &str) {
        let (path, staged) = (self.dir.path().join(path), self.dir.path().join("staged"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&staged, content).unwrap();
        fs::rename(staged, path).unwrap();
    }

    pub fn spawn(&self, drain_seconds: &str) -> Process {
        self.spawn_with(drain_seconds, &[])
    }

    pub fn spawn_with(&self, drain_seconds: &str, more: &[&str]) -> Process {
        let folders = [
            "--bundle",
            "bundle",
            "--secrets",
            "secrets",
            "--data",
            "data",
            "--service-account",
            ".",
        ];
        let network = ["--listen", "127.0.0.1:0", "--api-server", &self.issuer.url];
        let flags = fs::read_to_string(self.dir.path().join("flags")).unwrap();
        let flags: Vec<_> = flags.lines().collect();
        Process::spawn(
            self.dir.path(),
            &[
                &["serve", "--drain-seconds", drain_seconds][..],
                &folders,
                &network,
                &flags,
                more,
            ]
            .concat(),
        )
    }

    /// The process, and a client that is the agent's administrator.
    pub async fn serve(&self) -> (Process, Client) {
        let mut process = self.spawn("60");
        let admin = self.admin(&mut process).await;
        (process, admin)
    }

    pub async fn admin(&self, process: &mut Process) -> Client {
        Client::new(&process.url().await).with_token(
            self.issuer
                .token("default:helper", "cardinal.dev/default/helper/admin"),
        )
    }
}
