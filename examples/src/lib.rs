//! What the example servers share.

use axum::Router;
use once::Once;
use tokio::net::TcpListener;

/// Serves on `127.0.0.1:$PORT` (3000 by default) until SIGTERM or Ctrl-C. `URL` in `hint` becomes the address.
pub async fn serve(app: Router, once: &Once, hint: &str) -> anyhow::Result<()> {
    let port = std::env::var("PORT").map_or(Ok(3000), |port| port.parse())?;
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    println!("listening on {url}\n{}", hint.replace("URL", &url));

    let signal = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    };
    Ok(serve_until(listener, app, once, signal).await?)
}

/// Serves until `signal` is ready, and then until the work in hand is done.
pub async fn serve_until(listener: TcpListener, app: Router, once: &Once, signal: impl Future) -> std::io::Result<()> {
    let (stop, stopped) = tokio::sync::oneshot::channel();
    let server = axum::serve(listener, app).with_graceful_shutdown(async { stopped.await.unwrap_or(()) });
    let shutdown = async {
        signal.await;
        // The server stops accepting at once, so that retries go to another instance.
        let _ = stop.send(());
        // This waits for running steps, and for handlers whose clients have left.
        once.shutdown().await;
    };
    tokio::join!(server.into_future(), shutdown).0
}
