//! An inference server on the loopback interface: started, asked, and stopped.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use proofmark_protocol::{Problem, input};
use serde_json::Value;

use crate::system::process::{Group, wait_until};

/// How long a server may take to stop, once it is asked.
const SHUTDOWN: Duration = Duration::from_secs(30);

pub struct Server {
    group: Group,
    agent: ureq::Agent,
    address: String,
}

impl Server {
    /// Returns once it is healthy. The verifier's own timeout bounds the wait.
    pub fn start(command: &mut Command) -> Result<Self, Problem> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|free| free.local_addr());
        let port = port.map_err(|why| Problem::failed(format!("no port is free: {why}")))?.port();
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
        // Standard output belongs to the protocol.
        command.stdin(Stdio::null()).stdout(std::io::stderr());
        let group = Group::spawn(command).map_err(|why| {
            let program = command.get_program().display();
            Problem::absent(format!("cannot start `{program}`: {why}; install it"))
        })?;
        let agent = ureq::builder().try_proxy_from_env(false).redirects(0).max_idle_connections(0);
        let mut server =
            Self { group, agent: agent.build(), address: format!("http://127.0.0.1:{port}") };
        let health = server.agent.get(&format!("{}/health", server.address));
        wait_until(Duration::MAX, || server.group.has_exited() || health.clone().call().is_ok());
        match server.group.child.try_wait() {
            Ok(Some(status)) => Err(Problem::failed(format!("the server ended with {status}"))),
            _ => Ok(server),
        }
    }

    fn send(&self, route: &str, body: Option<&Value>) -> Result<impl BufRead + use<>, Problem> {
        let url = format!("{}{route}", self.address);
        let response = match body {
            Some(body) => {
                let request = self.agent.post(&url).set("Content-Type", "application/json");
                request.send_string(&body.to_string())
            }
            None => self.agent.get(&url).call(),
        };
        match response {
            Ok(response) => Ok(BufReader::new(response.into_reader())),
            Err(ureq::Error::Status(code, response)) => {
                Err(failed(route, format!("{code} {}", response.into_string().unwrap_or_default())))
            }
            Err(why) => Err(failed(route, why)),
        }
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
                Some(Ok(event)) => return Err(failed(route, &event["error"])),
                Some(Err(why)) => return Err(failed(route, why)),
                None => {}
            }
        }
        Ok(())
    }

    pub fn stop(mut self) -> Result<ExitStatus, Problem> {
        if let Ok(Some(status)) = self.group.child.try_wait() {
            return Err(Problem::failed(format!("the server ended early, with {status}")));
        }
        self.group.terminate();
        wait_until(SHUTDOWN, || self.group.has_exited());
        match (self.group.survivors(), self.group.child.try_wait()) {
            (None, Ok(Some(status))) => Ok(status),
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
