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

use super::desk::Desk;
use super::refusal::{Answered, Refusal};
use super::{answer, body};

const BODY_BYTES: usize = 16 << 20;

type Shared = State<Arc<Desk>>;
type Sent = Result<Bytes, BytesRejection>;

pub fn router(desk: Desk) -> Router {
    let desk = Arc::new(desk);
    let unknown = |status| {
        async move |method: Method, uri: Uri| Refusal(status, format!("there is no {method} {uri}"))
    };
    Router::new()
        .route("/v1/completions", post(|desk, sent| complete(desk, sent, false)))
        .route("/v1/chat/completions", post(|desk, sent| complete(desk, sent, true)))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post(tokenize))
        .route("/info", get(async |State(desk): Shared| Json(desk.hello.clone())))
        .route("/health", get(health))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(desk.clone(), admit))
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .with_state(desk)
}

async fn admit(State(desk): Shared, request: Request, next: Next) -> Answered<Response> {
    let credentials = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let token = credentials.and_then(|it| it.split_once(' '));
    // Digests are compared, so the time that it takes says nothing of the key.
    let given = token.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| Digest::of(it.1));
    match &desk.key {
        _ if request.uri().path() == "/health" => {}
        Some(key) if given.as_ref() != Some(key) => {
            let why = "give the server's API key as `Authorization: Bearer KEY`";
            return Err(Refusal(StatusCode::UNAUTHORIZED, why.into()));
        }
        // Any page that the user's browser opens can send requests to loopback.
        None if request.headers().contains_key(header::ORIGIN) => {
            let why = "a request from a web page needs a server that has an --api-key";
            return Err(Refusal(StatusCode::FORBIDDEN, why.into()));
        }
        _ => {}
    }
    Ok(next.run(request).await)
}

async fn health(State(desk): Shared) -> Json<Value> {
    let (running, waiting) = desk.gauge.read();
    Json(json!({ "status": "ok", "running": running, "waiting": waiting }))
}

fn card(desk: &Desk) -> Value {
    json!({
        "id": desk.name, "object": "model", "created": desk.started, "owned_by": "proofmark",
        "max_model_len": desk.intake.context,
    })
}

async fn models(State(desk): Shared) -> Json<Value> {
    Json(json!({ "object": "list", "data": [card(&desk)] }))
}

async fn model(State(desk): Shared, Path(name): Path<String>) -> Answered<Json<Value>> {
    desk.serves(&name).map(|()| Json(card(&desk)))
}

/// Parsing and tokenizing take time, which the thread that streams tokens does not have.
async fn aside<T: Send + 'static>(
    sent: Sent,
    work: impl FnOnce(&[u8]) -> Answered<T> + Send + 'static,
) -> Answered<T> {
    let bytes = sent.map_err(|why| match why.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            Refusal(status, format!("the body is over the limit of {} MiB", BODY_BYTES >> 20))
        }
        status => Refusal(status, why.body_text()),
    })?;
    tokio::task::spawn_blocking(move || work(&bytes)).await.map_err(Refusal::internal)?
}

async fn complete(State(desk): Shared, sent: Sent, is_chat: bool) -> Answered<Response> {
    let (form, choices) = aside(sent, move |bytes| desk.take(body::parse(bytes, is_chat)?)).await?;
    answer::respond(form, choices).await
}

async fn tokenize(State(desk): Shared, sent: Sent) -> Answered<Json<Value>> {
    let encode = move |bytes: &[u8]| {
        let body = body::tokenize(bytes)?;
        body.model.iter().try_for_each(|name| desk.serves(name))?;
        Ok(desk.intake.encode(&body.prompt, body.add_special_tokens.unwrap_or(true))?)
    };
    let tokens = aside(sent, encode).await?;
    Ok(Json(json!({ "count": tokens.len(), "tokens": tokens })))
}
