//! Generates the client and the server of each service. The manual builder needs no `protoc`.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name: &str, route: &str| {
        Method::builder()
            .name(name)
            .route_name(route)
            .input_type("super::Charge")
            .output_type("super::Receipt")
            .codec_path("tonic_prost::ProstCodec")
    };
    let payments = Service::builder()
        .package("shop")
        .name("Payments")
        .method(method("pay", "Pay").build())
        .method(method("upload", "Upload").client_streaming().build())
        .method(method("watch", "Watch").server_streaming().build())
        .method(method("chat", "Chat").client_streaming().server_streaming().build());
    let billing = Service::builder().package("shop").name("Billing").method(method("bill", "Bill").build());
    Builder::new().compile(&[payments.build(), billing.build()]);
    println!("cargo::rerun-if-changed=build.rs");
}
