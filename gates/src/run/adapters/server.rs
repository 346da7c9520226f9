//! An inference server: started on the loopback interface or attached to, asked, and stopped.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use proofmark_protocol::{Problem, input};
use serde_json::Value;
use ureq::ErrorKind::{ConnectionFailed, Dns};
use url::Url;

use crate::system::process::{Group, Member, wait_until};
use crate::system::programs;

/// How long a server may take to stop, once it is asked.
const SHUTDOWN: Duration = Duration::from_secs(30);
const USUAL_API: &str = "/v1";
/// How much of a refusal's body an error shows.
const QUOTED_CHARACTERS: usize = 500;

pub struct Server {
    /// An attached one has none.
    group: Option<Group>,
    agent: ureq::Agent,
    address: String,
    /// The path below which it has OpenAI's routes.
    pub api: String,
    key_variable: Option<String>,
}

pub fn free_port() -> Result<u16, Problem> {
    let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|free| free.local_addr());
    Ok(free.map_err(|why| Problem::failed(format!("no port is free: {why}")))?.port())
}

impl Server {
    fn at(address: String) -> Self {
        let agent = ureq::builder().try_proxy_from_env(false).redirects(0).max_idle_connections(0);
        Self {
            group: None,
            agent: agent.build(),
            address,
            api: USUAL_API.into(),
            key_variable: None,
        }
    }

    /// Starts one that takes the usual `--host` and `--port`, and has `/health`.
    pub fn start_usual(command: &mut Command) -> Result<Self, Problem> {
        let port = free_port()?;
        Self::start(
            command.args(["--host", "127.0.0.1", "--port", &port.to_string()]),
            port,
            "/health",
        )
    }

    /// Returns once the route answers with anything but "unavailable". The verifier's own timeout
    /// bounds the wait.
    pub fn start(command: &mut Command, port: u16, route: &str) -> Result<Self, Problem> {
        // Standard output belongs to the protocol.
        command.stdin(Stdio::null()).stdout(std::io::stderr());
        let mut group =
            Group::spawn(command).map_err(|why| programs::unstartable(command, &why))?;
        let server = Self::at(format!("http://127.0.0.1:{port}"));
        let is_ready = || match server.agent.get(&format!("{}{route}", server.address)).call() {
            Ok(_) => true,
            Err(ureq::Error::Status(code, _)) => code != 503 && code != 500,
            Err(ureq::Error::Transport(_)) => false,
        };
        wait_until(Duration::MAX, || group.has_exited() || is_ready());
        match group.child.try_wait() {
            Ok(Some(status)) => Err(Problem::failed(format!("the server ended with {status}"))),
            _ => Ok(Self { group: Some(group), ..server }),
        }
    }

    pub fn attach(url: &str, key_variable: Option<String>) -> Result<Self, Problem> {
        let url = Url::parse(url).map_err(|why| Problem::bad_input(format!("{url}: {why}")))?;
        let path = url.path().trim_end_matches('/');
        let api = if path.is_empty() { USUAL_API } else { path }.into();
        Ok(Self { api, key_variable, ..Self::at(url.origin().ascii_serialization()) })
    }

    /// For a server that has routes of its own beside OpenAI's.
    pub fn move_to_the_root_of_its_api(&mut self) {
        let api = std::mem::replace(&mut self.api, USUAL_API.into());
        self.address += api.trim_end_matches(USUAL_API);
    }

    fn key(&self) -> Option<String> {
        let key = std::env::var(self.key_variable.as_ref()?).ok()?;
        Some(key.trim().to_owned()).filter(|key| !key.is_empty())
    }

    fn send(&self, route: &str, body: Option<&Value>) -> Result<impl BufRead + use<>, Problem> {
        let url = format!("{}{route}", self.address);
        let mut request = self.agent.request(if body.is_some() { "POST" } else { "GET" }, &url);
        if let Some(key) = self.key() {
            request = request.set("Authorization", &format!("Bearer {key}"));
        }
        let response = match body {
            Some(body) => {
                request.set("Content-Type", "application/json").send_string(&body.to_string())
            }
            None => request.call(),
        };
        let is_attached = self.group.is_none();
        match response {
            Ok(response) => Ok(BufReader::new(response.into_reader())),
            Err(ureq::Error::Status(code @ (401 | 403), _)) => {
                Err(Problem::absent(match &self.key_variable {
                    _ if !is_attached => {
                        format!("the server answers {code}: give it a command that asks for no key")
                    }
                    Some(name) => format!("{url} answers {code}: set {name} to its key"),
                    None => format!(
                        "{url} answers {code}: put its key in a variable, and name that as the \
                         spec's `key_variable`, or with `--key-variable` of `new`"
                    ),
                }))
            }
            Err(ureq::Error::Status(code, response)) => {
                let said = self.without_key(&response.into_string().unwrap_or_default());
                let said = String::from_iter(said.chars().take(QUOTED_CHARACTERS));
                Err(failed(route, format!("{code} {said}")))
            }
            Err(why) if is_attached && matches!(why.kind(), ConnectionFailed | Dns) => {
                Err(Problem::absent(format!("no server answers at {}: start it", self.address)))
            }
            Err(why) => Err(failed(route, self.without_key(&why.to_string()))),
        }
    }

    /// An error is kept in the evidence, and a server may quote its request.
    fn without_key(&self, text: &str) -> String {
        self.key().map_or(text.into(), |key| text.replace(&key, "[the key]"))
    }

    pub fn text(&self, route: &str) -> Result<String, Problem> {
        std::io::read_to_string(self.send(route, None)?).map_err(|why| failed(route, why))
    }

    /// A POST whose answer says nothing.
    pub fn tell(&self, route: &str) -> Result<(), Problem> {
        self.send(route, Some(&Value::Object(Default::default()))).map(drop)
    }

    /// A POST if there is a body, and otherwise a GET.
    pub fn json(&self, route: &str, body: Option<&Value>) -> Result<Value, Problem> {
        serde_json::from_reader(self.send(route, body)?).map_err(|why| failed(route, why))
    }

    /// Hands over each server-sent event as it arrives.
    pub fn stream(
        &self,
        route: &str,
        body: &Value,
        mut receive: impl FnMut(Value) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        for line in input::lines(self.send(route, Some(body))?) {
            let line = line.map_err(|why| failed(route, why))?;
            let line = String::from_utf8_lossy(&line);
            let data = line.strip_prefix("data:").map(str::trim).filter(|data| *data != "[DONE]");
            match data.map(serde_json::from_str::<Value>) {
                Some(Ok(event)) if event["error"].is_null() => receive(event)?,
                Some(Ok(event)) => {
                    return Err(failed(route, self.without_key(&event["error"].to_string())));
                }
                Some(Err(why)) => return Err(failed(route, why)),
                None => {}
            }
        }
        Ok(())
    }

    pub fn processes(&self) -> Vec<Member> {
        self.group.iter().flat_map(|group| group.family.members()).collect()
    }

    /// Returns how it ended, unless it was attached to. With `patience`, it has that long to end,
    /// and so have its workers.
    pub fn stop(self, patience: Option<Duration>) -> Result<Option<ExitStatus>, Problem> {
        let Some(mut group) = self.group else { return Ok(None) };
        if let Ok(Some(status)) = group.child.try_wait() {
            return Err(Problem::failed(format!("the server ended early, with {status}")));
        }
        group.terminate();
        match patience {
            Some(limit) => {
                wait_until(limit, || group.has_exited() && group.family.members().is_empty())
            }
            None => wait_until(SHUTDOWN, || group.has_exited()),
        };
        match (group.survivors(), group.child.try_wait()) {
            (None, Ok(Some(status))) => Ok(Some(status)),
            (names, _) => Err(Problem::failed(format!(
                "the server left processes behind: {}",
                names.unwrap_or_default()
            ))),
        }
    }
}

fn failed(route: &str, why: impl std::fmt::Display) -> Problem {
    Problem::failed(format!("the server failed at {route}: {why}"))
}
