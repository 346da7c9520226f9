//! Errors, in the form that OpenAI's clients read.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type ApiResult<T> = Result<T, ApiError>;
/// The error says what is wrong with the request.
pub type Checked<T> = Result<T, String>;

pub struct ApiError(pub StatusCode, pub String);

/// A bare message is about the request.
impl From<String> for ApiError {
    fn from(why: String) -> Self {
        Self(StatusCode::BAD_REQUEST, why)
    }
}

impl ApiError {
    pub fn internal(why: impl ToString) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, why.to_string())
    }

    pub fn engine_stopped() -> Self {
        Self::internal("the engine has stopped: its log says why")
    }

    pub fn json(&self) -> Value {
        let kind = match self.0 {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.1, "type": kind, "param": null, "code": null } })
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.0, Json(self.json())).into_response();
        let advice = match self.0 {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::REQUEST_TIMEOUT => Some((header::CONNECTION, "close")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, it)| (name, HeaderValue::from_static(it))));
        response
    }
}
