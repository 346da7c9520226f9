//! The socket, and the signals that end it.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use axum::Router;
use hyper_util::server::graceful::GracefulShutdown;
use proofmark_protocol::Problem;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;

use super::access::Access;
use super::submit::Server;
use super::{connection, routes};
use crate::Result;

const BACKLOG: u32 = 4096;
/// How many bodies are parsed and tokenized at once, which bounds the memory that this takes.
const INPUT_THREADS: usize = 4;
/// How long a client may leave its answer unread. A drain waits as long for a request that is half
/// sent.
const STALL: Duration = Duration::from_secs(60);

pub fn bind(host: &str, port: u16) -> Result<TcpSocket> {
    let attempt = || {
        let address = (host, port).to_socket_addrs()?.min().ok_or(io::ErrorKind::NotFound)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        // Connections inherit this.
        socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(STALL))?;
        socket.bind(address).map(|()| socket)
    };
    attempt().map_err(|why| {
        let advice = "give another --port or --host";
        Problem::bad_input(format!("cannot listen on {host}:{port}: {why}; {advice}"))
    })
}

pub struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    signals: Signals,
    runtime: Runtime,
}

struct Signals(Signal, Signal);

impl Signals {
    async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}

impl Listener {
    pub fn open(socket: TcpSocket) -> Result<Self> {
        let attempt = || {
            let mut builder = Builder::new_current_thread();
            let runtime = builder.max_blocking_threads(INPUT_THREADS).enable_all().build()?;
            let _inside = runtime.enter();
            let signals =
                Signals(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let socket = socket.listen(BACKLOG)?;
            io::Result::Ok(Self { address: socket.local_addr()?, socket, signals, runtime })
        };
        attempt().map_err(|why| Problem::failed(format!("cannot start the server: {why}")))
    }

    /// Serves until a signal comes or the engine has `stopped`, and then answers the open requests.
    pub fn serve(
        self,
        server: Server,
        access: Access,
        stopped: oneshot::Receiver<()>,
    ) -> Result<()> {
        let Self { socket, mut signals, runtime, .. } = self;
        let permits = server.permits.clone();
        let capacity = server.capacity;
        let is_idle = || permits.available_permits() == capacity;
        let (drain, draining) = oneshot::channel::<()>();
        let head_timeout = server.request_timeout;
        let serving = accept(socket, routes::router(server, access), head_timeout, draining);
        let ending = async {
            tokio::select! {
                () = signals.next() => eprintln!("finishing the open requests; signal again to quit"),
                _ = stopped => {}
            }
            drop(drain);
            let patience = async {
                stalled(is_idle).await;
            };
            tokio::select! {
                () = signals.next() => Err(Problem::failed("stopped with requests still open")),
                () = patience => Err(Problem::failed("stopped with stalled connections still open")),
            }
        };
        runtime.block_on(async {
            tokio::select! {
                () = serving => Ok(()),
                ended = ending => ended,
            }
        })
    }
}

/// Takes connections until it is told to drain, and returns once they have all ended.
async fn accept(
    mut socket: TcpListener,
    router: Router,
    head_timeout: Duration,
    mut draining: oneshot::Receiver<()>,
) {
    let connections = GracefulShutdown::new();
    loop {
        let (stream, _) = tokio::select! {
            // This one waits and tries again when the process has no file to spare.
            accepted = axum::serve::Listener::accept(&mut socket) => accepted,
            _ = &mut draining => break,
        };
        tokio::spawn(connection::serve(
            stream,
            router.clone(),
            head_timeout,
            connections.watcher(),
        ));
    }
    drop((socket, router));
    connections.shutdown().await;
}

async fn stalled(is_idle: impl Fn() -> bool) {
    let mut idle_seconds = 0;
    while idle_seconds < STALL.as_secs() {
        tokio::time::sleep(Duration::from_secs(1)).await;
        idle_seconds = if is_idle() { idle_seconds + 1 } else { 0 };
    }
}
