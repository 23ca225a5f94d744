//! What the example servers share.

use axum::Router;
use once::Once;

/// Serves on `127.0.0.1:$PORT` (3000 by default) until SIGTERM or Ctrl-C. `URL` in `hint` becomes the address.
pub async fn serve(app: Router, once: &Once, hint: &str) -> anyhow::Result<()> {
    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    let (url, once) = (format!("http://{}", listener.local_addr()?), once.clone());
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    println!("listening on {url}\n{}", hint.replace("URL", &url));

    let stop = async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        // This waits for running steps, and for handlers whose clients have left.
        once.shutdown().await;
    };
    Ok(axum::serve(listener, app).with_graceful_shutdown(stop).await?)
}
