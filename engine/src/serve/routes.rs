//! Which routes there are, and who may use them.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use proofmark_protocol::Digest;
use serde_json::{Value, json};

use super::error::{ApiError, ApiResult};
use super::submit::Server;
use super::{answer, body};

const BODY_BYTES: usize = 16 << 20;

type SharedServer = State<Arc<Server>>;
type ReceivedBody = Result<Bytes, BytesRejection>;

pub fn router(server: Server) -> Router {
    let server = Arc::new(server);
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            ApiError(status, format!("there is no {method} {uri}"))
        }
    };
    Router::new()
        .route("/v1/completions", post(|server, received| complete(server, received, false)))
        .route("/v1/chat/completions", post(|server, received| complete(server, received, true)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post(tokenize))
        .route("/info", get(async |State(server): SharedServer| Json(server.hello.clone())))
        .route("/health", get(health))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(server.clone(), authorize))
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .with_state(server)
}

async fn authorize(
    State(server): SharedServer,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let credentials = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let token = credentials.and_then(|it| it.split_once(' '));
    // Digests are compared, so the time that it takes says nothing of the key.
    let given = token.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| Digest::of(it.1));
    match &server.key {
        _ if request.uri().path() == "/health" => {}
        Some(key) if given.as_ref() != Some(key) => {
            let why = "give the server's API key as `Authorization: Bearer KEY`";
            return Err(ApiError(StatusCode::UNAUTHORIZED, why.into()));
        }
        // Any page that the user's browser opens can send requests to loopback.
        None if request.headers().contains_key(header::ORIGIN) => {
            let why = "a request from a web page needs a server that has an --api-key";
            return Err(ApiError(StatusCode::FORBIDDEN, why.into()));
        }
        _ => {}
    }
    Ok(next.run(request).await)
}

async fn health(State(server): SharedServer) -> Json<Value> {
    let (running, waiting) = server.gauge.read();
    Json(json!({ "status": "ok", "running": running, "waiting": waiting }))
}

fn model_object(server: &Server) -> Value {
    json!({
        "id": server.name, "object": "model", "created": server.started, "owned_by": "proofmark",
        "max_model_len": server.processor.context,
    })
}

async fn models(State(server): SharedServer) -> Json<Value> {
    Json(json!({ "object": "list", "data": [model_object(&server)] }))
}

async fn model(State(server): SharedServer, Path(name): Path<String>) -> ApiResult<Json<Value>> {
    server.serves(&name).map(|()| Json(model_object(&server)))
}

/// Parsing and tokenizing take time, which the thread that streams tokens does not have.
async fn in_background<T: Send + 'static>(
    received: ReceivedBody,
    work: impl FnOnce(&[u8]) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let bytes = received.map_err(|why| match why.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            ApiError(status, format!("the body is over the limit of {} MiB", BODY_BYTES >> 20))
        }
        status => ApiError(status, why.body_text()),
    })?;
    tokio::task::spawn_blocking(move || work(&bytes)).await.map_err(ApiError::internal)?
}

async fn complete(
    State(server): SharedServer,
    received: ReceivedBody,
    is_chat: bool,
) -> ApiResult<Response> {
    let (format, choices) =
        in_background(received, move |bytes| server.submit(body::parse(bytes, is_chat)?)).await?;
    answer::respond(format, choices).await
}

async fn tokenize(State(server): SharedServer, received: ReceivedBody) -> ApiResult<Json<Value>> {
    let encode = move |bytes: &[u8]| {
        let body = body::tokenize(bytes)?;
        body.model.iter().try_for_each(|name| server.serves(name))?;
        Ok(server.processor.encode(&body.prompt, body.add_special_tokens.unwrap_or(true))?)
    };
    let tokens = in_background(received, encode).await?;
    Ok(Json(json!({ "count": tokens.len(), "tokens": tokens })))
}
