//! Which routes there are, and how each gets its body.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, MatchedPath, Path, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::access::Access;
use super::error::{ApiError, ApiResult};
use super::submit::Server;
use super::worker::Submission;
use super::{answer, body, fields, responses};

const BODY_BYTES: usize = 16 << 20;

type SharedServer = State<Arc<Server>>;

pub fn router(server: Server, access: Access) -> Router {
    let server = Arc::new(server);
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            ApiError(status, format!("there is no {method} {uri}"))
        }
    };
    let routes = Router::new()
        .route("/v1/completions", post(|server, received| complete(server, received, false)))
        .route("/v1/chat/completions", post(|server, received| complete(server, received, true)))
        .route("/v1/responses", post(respond))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post(tokenize))
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        .route("/info", get(async |State(server): SharedServer| Json(server.hello.clone())))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(unknown(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(DefaultBodyLimit::max(BODY_BYTES))
        .with_state(server.clone());
    access.guard(routes).layer(middleware::from_fn_with_state(server, count))
}

async fn count(State(server): SharedServer, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = next.run(request).await;
    let status = response.status();
    let labels = [route.as_ref().map_or("other", MatchedPath::as_str), status.as_str()];
    server.metrics.responses.with_label_values(&labels).inc();
    response
}

async fn health(State(server): SharedServer) -> Json<Value> {
    let [running, waiting] = server.metrics.sequences();
    Json(json!({ "status": "ok", "running": running, "waiting": waiting }))
}

async fn metrics(State(server): SharedServer) -> ApiResult<impl IntoResponse> {
    Ok((
        [(CONTENT_TYPE, prometheus::TEXT_FORMAT)],
        server.metrics.page().map_err(ApiError::internal)?,
    ))
}

async fn reset_prefix_cache(State(server): SharedServer, _: Received) -> ApiResult<Json<Value>> {
    server.send(Submission::ForgetPrefixes).map(|()| Json(json!({})))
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

/// A body that has come whole, and in time.
struct Received(Bytes);

impl FromRequest<Arc<Server>> for Received {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> ApiResult<Self> {
        let seconds = server.request_timeout.as_secs();
        let late = |_| {
            let why = format!("the body did not come within {seconds} s (--request-timeout)");
            ApiError(StatusCode::REQUEST_TIMEOUT, why)
        };
        let reading =
            tokio::time::timeout(server.request_timeout, Bytes::from_request(request, &()));
        reading.await.map_err(late)?.map(Self).map_err(|why| match why.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                ApiError(status, format!("the body is over the limit of {} MiB", BODY_BYTES >> 20))
            }
            status => ApiError(status, why.body_text()),
        })
    }
}

/// Parsing and tokenizing take time, which the thread that streams tokens does not have.
async fn in_background<T: Send + 'static>(
    Received(bytes): Received,
    work: impl FnOnce(&[u8]) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(move || work(&bytes)).await.map_err(ApiError::internal)?
}

async fn complete(
    State(server): SharedServer,
    received: Received,
    is_chat: bool,
) -> ApiResult<Response> {
    let submit = move |bytes: &[u8]| server.submit(body::parse(fields::read(bytes)?, is_chat)?);
    let (format, choices) = in_background(received, submit).await?;
    answer::respond(format, choices).await
}

async fn respond(State(server): SharedServer, received: Received) -> ApiResult<Response> {
    let has_prefix_cache = server.hello.settings["prefix-cache"] == "on";
    let submit = move |bytes: &[u8]| {
        let request = fields::read(bytes)?;
        let head = responses::head(&request, &server.name);
        let chat = body::parse(responses::as_chat(request)?, true)?;
        Ok((head, chat.body.stream, server.submit(chat)?))
    };
    let reworded = |ApiError(status, why)| ApiError(status, responses::in_own_words(&why));
    let (head, stream, (format, choices)) =
        in_background(received, submit).await.map_err(reworded)?;
    responses::respond(head, stream, format.usage, has_prefix_cache, choices).await
}

async fn tokenize(State(server): SharedServer, received: Received) -> ApiResult<Json<Value>> {
    let encode = move |bytes: &[u8]| {
        let body = body::tokenize(bytes)?;
        body.model.iter().try_for_each(|name| server.serves(name))?;
        Ok(server.processor.encode(&body.prompt, body.add_special_tokens.unwrap_or(true))?)
    };
    let tokens = in_background(received, encode).await?;
    Ok(Json(json!({ "count": tokens.len(), "tokens": tokens })))
}
