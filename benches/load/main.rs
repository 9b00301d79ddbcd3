//! The benchmark's client and upstream, both lean enough to share one core.
//!
//! `load serve FOLDER` runs the upstream. `load` alone reads a [`client::Plan`] from its input.

mod client;
mod upstream;
mod wire;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    match std::env::args().nth(2) {
        Some(folder) => upstream::serve(folder.as_ref()).await,
        None => {
            let plan = std::io::stdin().lines().next().ok_or("run this through benches/run")??;
            client::run(serde_json::from_str(&plan)?).await
        }
    }
}
