//! One client's connection. It may lie idle between requests, but a head that has begun must end in time.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::Watcher;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedReadHalf;
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Idle,
    SendingHead,
    Handled,
}

/// Notices the first byte of a head. hyper's own timeout would count the idle time too.
struct Reader(OwnedReadHalf, watch::Sender<Stage>);

impl AsyncRead for Reader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.0).poll_read(context, buffer))?;
        if *self.1.borrow() == Stage::Idle {
            self.1.send_replace(Stage::SendingHead);
        }
        Poll::Ready(Ok(()))
    }
}

pub async fn serve(stream: TcpStream, router: Router, head_timeout: Duration, drain: Watcher) {
    // Each token goes out when it is made. Without this it only goes later.
    _ = stream.set_nodelay(true);
    let (stage, mut changes) = watch::channel(Stage::SendingHead);
    let (reader, writer) = stream.into_split();
    let stream = TokioIo::new(tokio::io::join(Reader(reader, stage.clone()), writer));
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |request| {
        let stage = stage.clone();
        stage.send_replace(Stage::Handled);
        let response = router.call(request);
        async move { response.await.inspect(|_| _ = stage.send_replace(Stage::Idle)) }
    });
    let too_slow = async {
        while changes.wait_for(|stage| *stage == Stage::SendingHead).await.is_ok()
            && tokio::time::timeout(head_timeout, changes.changed()).await.is_ok()
        {}
    };
    tokio::select! {
        _ = drain.watch(http1::Builder::new().serve_connection(stream, service)) => {}
        () = too_slow => {}
    }
}
