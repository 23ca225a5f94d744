//! What the example servers share.

use axum::Router;
use once::Once;

/// Serves on `127.0.0.1:$PORT` (3000 by default) until Ctrl-C. `URL` in `hint` becomes the address.
pub async fn serve(app: Router, once: &Once, hint: &str) -> anyhow::Result<()> {
    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("listening on {url}\n{}", hint.replace("URL", &url));

    axum::serve(listener, app)
        .with_graceful_shutdown(async { tokio::signal::ctrl_c().await.unwrap_or_default() })
        .await?;
    // Handlers whose clients have left are still running, and their results still count.
    Ok(tokio::time::timeout(std::time::Duration::from_secs(30), once.drain()).await?)
}
