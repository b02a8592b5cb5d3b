//! A loopback server, and on top of it a mock that records requests and answers by script.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;

pub struct Listener {
    pub url: String,
    open: Arc<AtomicUsize>,
}

impl Listener {
    /// Like Google, it allows 100 calls on an HTTP/2 connection.
    pub async fn start<F>(
        tls: Option<TlsAcceptor>,
        handle: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url =
            format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr().unwrap());
        let open = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&open);
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (tls, handle, open) = (tls.clone(), handle.clone(), Arc::clone(&counter));
                let service = hyper::service::service_fn(move |request| {
                    let response = handle(request);
                    async { Ok::<_, Infallible>(response.await) }
                });
                open.fetch_add(1, Ordering::SeqCst);
                tokio::spawn(async move {
                    socket.set_nodelay(true).unwrap();
                    let mut server = auto::Builder::new(TokioExecutor::new());
                    server.http2().max_concurrent_streams(100);
                    if let Some(tls) = tls {
                        if let Ok(socket) = tls.accept(socket).await {
                            let _ = server.serve_connection(TokioIo::new(socket), service).await;
                        }
                    } else {
                        let _ = server.serve_connection(TokioIo::new(socket), service).await;
                    }
                    open.fetch_sub(1, Ordering::SeqCst);
                });
            }
        });
        Self { url, open }
    }

    pub fn open_connections(&self) -> usize {
        self.open.load(Ordering::SeqCst)
    }
}

#[derive(Clone)]
pub struct Seen {
    /// The method, the path and the query.
    pub line: String,
    pub headers: HeaderMap,
    pub body: String,
}

impl Seen {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

#[derive(Clone)]
pub enum Reply {
    Json(u16, Value),
    Text(u16, &'static str),
    Never,
}

type Script = Box<dyn FnMut(&Seen) -> Reply + Send>;

pub struct HttpMock {
    pub url: String,
    state: Arc<Mutex<(Vec<Seen>, Script)>>,
}

impl HttpMock {
    pub async fn start(
        tls: Option<TlsAcceptor>,
        script: impl FnMut(&Seen) -> Reply + Send + 'static,
    ) -> Self {
        let state = Arc::new(Mutex::new((Vec::new(), Box::new(script) as Script)));
        let shared = Arc::clone(&state);
        let listener = Listener::start(tls, move |request| answer(Arc::clone(&shared), request)).await;
        Self { url: listener.url, state }
    }

    pub fn script(&self, script: impl FnMut(&Seen) -> Reply + Send + 'static) {
        self.state.lock().unwrap().1 = Box::new(script);
    }

    /// Gives these replies in order, and the last one from then on.
    pub fn reply(&self, replies: impl Into<Vec<Reply>>) {
        let mut replies = replies.into();
        self.script(move |_| if replies.len() > 1 { replies.remove(0) } else { replies[0].clone() });
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.lock().unwrap().0.clone()
    }

    pub fn last(&self) -> Seen {
        self.seen().pop().unwrap()
    }
}

async fn answer(state: Arc<Mutex<(Vec<Seen>, Script)>>, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let seen = Seen {
        line: format!("{} {}", head.method, head.uri.path_and_query().unwrap()),
        headers: head.headers,
        body: String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap(),
    };
    let reply = {
        let (log, script) = &mut *state.lock().unwrap();
        log.push(seen.clone());
        script(&seen)
    };
    let (status, text) = match reply {
        Reply::Json(status, json) => (status, json.to_string()),
        Reply::Text(status, text) => (status, text.to_owned()),
        Reply::Never => std::future::pending().await,
    };
    Response::builder().status(status).header("metadata-flavor", "Google").body(Body::new(text)).unwrap()
}
