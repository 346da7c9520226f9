//! Who may use the server: the holders of its key, and the web pages of listed origins.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use proofmark_protocol::Digest;
use tower_http::cors::{AllowHeaders, CorsLayer};

use super::error::{ApiError, ApiResult};

pub struct Access {
    pub key: Option<Digest>,
    pub origins: Vec<HeaderValue>,
}

/// Reads a value of `--allow-origin`, and spells it as a browser does.
pub fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let text = text.trim_end_matches('/').to_lowercase();
    let is_origin = text.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
    let origin = text.parse().ok().filter(|_| is_origin);
    origin.ok_or("give SCHEME://HOST or SCHEME://HOST:PORT, such as http://localhost:3000")
}

impl Access {
    /// A preflight has no key, so it is answered before the key is asked for.
    pub fn guard(self, routes: Router) -> Router {
        let cors = CorsLayer::new()
            .allow_origin(self.origins.clone())
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true)
            .expose_headers([header::RETRY_AFTER])
            .max_age(Duration::from_secs(600));
        let access = Arc::new(self);
        let keyed = routes.layer(from_fn_with_state(access.clone(), check_key));
        keyed.layer(cors).layer(from_fn_with_state(access, check_origin))
    }
}

fn is_open(request: &Request) -> bool {
    request.uri().path() == "/health"
}

/// Any page that the user's browser opens can send requests to loopback.
async fn check_origin(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let is_listed = |origin: &HeaderValue| access.origins.contains(origin);
    let stranger = request.headers().get(header::ORIGIN).filter(|origin| !is_listed(origin));
    let is_guarded = access.key.is_some() || is_open(&request);
    if let Some(origin) = stranger.filter(|_| !is_guarded || request.method() == Method::OPTIONS) {
        let origin = String::from_utf8_lossy(origin.as_bytes());
        let why =
            format!("a page of {origin} may not use this server: list it with --allow-origin");
        return Err(ApiError(StatusCode::FORBIDDEN, why));
    }
    Ok(next.run(request).await)
}

async fn check_key(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let credentials = request.headers().get(header::AUTHORIZATION).and_then(|it| it.to_str().ok());
    let token = credentials.and_then(|it| it.split_once(' '));
    // Digests are compared, so the time that it takes says nothing of the key.
    let given = token.filter(|it| it.0.eq_ignore_ascii_case("bearer")).map(|it| Digest::of(it.1));
    match &access.key {
        Some(key) if given.as_ref() != Some(key) && !is_open(&request) => {
            let why = "give the server's API key as `Authorization: Bearer KEY`";
            Err(ApiError(StatusCode::UNAUTHORIZED, why.into()))
        }
        _ => Ok(next.run(request).await),
    }
}
