//! The routes for model calls: a shared model's, and those of an agent's own image.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::HeaderValue,
    response::Response,
};

use super::{Server, access_log, auth::check_not_a_web_page};
use crate::{
    a2a::ErrorKind,
    bundle::{BOOKED_HEADER, Sharing},
    proxy::{Refusal, RefusalKind},
    runtime::Config,
};

/// Only the pod's own containers can reach it, so it asks for no token.
pub fn image_router(server: Arc<Server>) -> axum::Router {
    axum::Router::new().fallback(of_image).with_state(server)
}

async fn of_image(State(server): State<Arc<Server>>, request: Request) -> Response {
    let config = server.runtime.config();
    let served = match (
        check_not_a_web_page(request.headers()),
        server.runtime.container(),
    ) {
        (Ok(()), Some(container)) => container.serve(&config, request).await,
        (Err(error), _) => Err(RefusalKind::Forbidden.because(error.message)),
        (_, None) => Err(RefusalKind::Unavailable.because("the agent has no container")),
    };
    served.unwrap_or_else(|refusal| {
        tracing::info!(agent = config.bundle.name, kind = ?refusal.kind, "a model call of the image was refused");
        refusal.into_response(&config.bundle.model)
    })
}

pub async fn of_shared_model(State(server): State<Arc<Server>>, request: Request) -> Response {
    let config = server.runtime.config();
    let sharing = config.bundle.sharing.as_ref();
    let served = serve(&server, &config, sharing, request).await;
    let mut response = served.unwrap_or_else(|refusal| refusal.into_response(&config.bundle.model));
    if let Some(Ok(name)) = sharing.map(|sharing| HeaderValue::try_from(&sharing.name)) {
        response.headers_mut().insert(BOOKED_HEADER, name);
    }
    response
}

async fn serve(
    server: &Server,
    config: &Config,
    sharing: Option<&Sharing>,
    request: Request,
) -> Result<Response, Refusal> {
    let not_ready = || RefusalKind::Unavailable.because("the shared model is not ready; its status says why");
    let (proxy, sharing) = server.runtime.proxy().zip(sharing).ok_or_else(not_ready)?;
    let client = server
        .authenticator
        .model_client(request.headers(), &sharing.name)
        .await
        .map_err(|error| {
            access_log::refusal(&error);
            match error.kind {
                ErrorKind::Unavailable => RefusalKind::Unavailable,
                ErrorKind::PermissionDenied => RefusalKind::Forbidden,
                _ => RefusalKind::Unauthenticated,
            }
            .because(error.message)
        })?;
    if config.bundle.suspend {
        return Err(
            RefusalKind::Forbidden.because(format!("ClusterModelConfig \"{}\" is suspended", sharing.name))
        );
    }
    let model = config.model.clone().ok_or_else(not_ready)?;
    proxy.serve(model, sharing, client, request).await
}
