//! The modules of mountlet that are fuzzed, compiled from their own files. mountlet has no library.

// These lints are about a library's interface, which the modules are only here.
#![allow(clippy::should_implement_trait)]

#[path = "../src/csi/server/authority/mod.rs"]
pub mod authority;
#[path = "../src/mounter/link.rs"]
pub mod link;
#[path = "../src/linux/mod.rs"]
pub mod linux;
#[path = "../embedded/protocol.rs"]
pub mod protocol;
#[path = "../src/manifest/quantity.rs"]
pub mod quantity;

#[path = "../src/image"]
pub mod image {
    mod entries;
    pub mod tree;
    pub mod unpack;
}

#[path = "../embedded/socket.rs"]
pub mod socket;
#[path = "../embedded/sys.rs"]
pub mod sys;

// `quantity` names one wrapper of a string from k8s-openapi, which takes minutes to compile.
extern crate self as k8s_openapi;
pub mod apimachinery {
    pub mod pkg {
        pub mod api {
            pub mod resource {
                pub struct Quantity(pub String);
            }
        }
    }
}
