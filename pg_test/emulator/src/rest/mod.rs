//! The REST port: BigQuery's v2 API, the token endpoint and the control API.

mod control;
mod data;
mod digest;
mod job;
mod jobs;
mod metadata;
mod methods;
mod policies;
mod request;
mod routines;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use serde_json::{Value as Json, json};
use tokio::net::TcpListener;

use self::request::Request;
use crate::control::{ADMINISTRATOR, SECOND};
use crate::emulator::Emulator;
use crate::error::{ApiError, ApiResult, require};

const MAX_BODY_BYTES: usize = 10 << 20;

pub async fn serve(emulator: Arc<Emulator>, listener: TcpListener) -> std::io::Result<()> {
    let listener = listener.tap_io(|socket| {
        let _ = socket.set_nodelay(true);
    });
    axum::serve(listener, axum::Router::new().fallback(handle).with_state(emulator)).await
}

async fn handle(State(emulator): State<Arc<Emulator>>, request: axum::extract::Request) -> Response {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    // In its own task, a hung call goes on after its client has given up.
    let result =
        tokio::spawn(route(emulator, request)).await.unwrap_or_else(|error| Err(ApiError::internal(error)));
    let (status, body) = match result {
        Ok(Json::Null) => return StatusCode::NO_CONTENT.into_response(),
        Ok(body) => (200, body),
        Err(error) => {
            eprintln!("{method} {path}: {} {}", error.http, error.message);
            let oauth = json!({"error": error.reason, "error_description": error.message});
            (error.http, if path == "/token" { oauth } else { error.body() })
        }
    };
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    (status, [(header::CONTENT_TYPE, "application/json; charset=UTF-8")], body.to_string()).into_response()
}

async fn route(emulator: Arc<Emulator>, request: axum::extract::Request) -> ApiResult<Json> {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, MAX_BODY_BYTES)
        .await
        .map_err(|error| ApiError::invalid(error.to_string()))?;
    let decode = |segment| percent_encoding::percent_decode_str(segment).decode_utf8_lossy();
    let segments: Vec<_> = head.uri.path().split('/').skip(1).map(decode).collect();
    let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
    let method = head.method.as_str();
    if (method, &segments[..]) == ("POST", &["token"]) {
        return methods::call(&emulator, "token", "", async { token(&emulator, &body) }).await;
    }

    let body = if body.is_empty() { Ok(json!({})) } else { serde_json::from_slice(&body) };
    let body = body.map_err(|error| ApiError::invalid(format!("Invalid JSON payload received: {error}")))?;
    require(body.is_object(), || "The body must be a JSON object".into())?;
    let header = |name| head.headers.get(name).map(|value| value.to_str().unwrap_or_default().to_owned());
    let mut request = Request {
        query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect(),
        body,
        if_match: header(header::IF_MATCH),
        token: header(header::AUTHORIZATION),
        member: ADMINISTRATOR.to_owned(),
    };
    if emulator.catalog.lock().has_expiry {
        tokio::task::block_in_place(|| emulator.catalog.lock().expire(emulator.clock.now()));
    }
    match segments[..] {
        ["emulator", name] => control::route(&emulator, method, name, &request).await,
        ["bigquery", "v2", "projects", project, ref rest @ ..] => {
            request.member = emulator
                .authenticate(&head.headers)
                .map_err(|message| ApiError::new(401, "authError", message))?;
            methods::route(&emulator, method, project, rest, &request).await
        }
        _ => Err(ApiError::not_found(head.uri.path())),
    }
}

fn token(emulator: &Emulator, body: &[u8]) -> ApiResult<Json> {
    let grant: Json = serde_json::from_slice(body).unwrap_or_else(|_| form_urlencoded::parse(body).collect());
    if grant["grant_type"] != "refresh_token" {
        return Err(ApiError::new(400, "unsupported_grant_type", "The grant_type must be refresh_token"));
    }
    let Some(refresh_token) = grant["refresh_token"].as_str().filter(|token| !token.is_empty()) else {
        return Err(ApiError::new(400, "invalid_request", "Missing required parameter: refresh_token"));
    };
    let lifetime = emulator.settings().token_lifetime_s;
    let token = emulator.tokens.issue(refresh_token, emulator.clock.now() + i64::from(lifetime) * SECOND);
    Ok(json!({"access_token": token, "token_type": "Bearer", "expires_in": lifetime}))
}
