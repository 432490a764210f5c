//! Gives the library UCX's soname, by which the dynamic linker takes it for the `libucp` that a program needs.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
