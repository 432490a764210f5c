//! The library's version, and `ucp_context_t`.

use std::ffi::{c_char, c_uint};
use std::fmt::Write;
use std::sync::{Arc, Once};

use weftline::snapshot::TagLayout;

use crate::abi::*;
use crate::config::Config;
use crate::request;
use crate::settings::{self, Host, Translation};
use crate::status::{Result, Status, status, void};

/// The caller holds one count of it, and each worker another.
pub struct Context {
    pub inner: weftline::Context,
    pub features: u64,
    pub request_layout: request::Layout,
    /// Whether `UCX_TLS` lets a worker reach only itself.
    pub is_self_only: bool,
    /// How the MPI that has made this context fills its tags, if one has.
    pub tag_layout: Option<TagLayout>,
    is_shared: bool,
    name: String,
}

impl Context {
    #[inline(always)]
    pub fn check_feature(&self, feature: u64) -> Result {
        if self.features & feature != 0 { Ok(()) } else { Err(lacks_feature(feature)) }
    }

    /// One more count of a context that `ucp_init_version` has made.
    pub fn share(&self) -> Arc<Self> {
        // SAFETY: every context lies in an `Arc`, of which the caller's handle is a count.
        unsafe {
            Arc::increment_strong_count(self);
            Arc::from_raw(self)
        }
    }

    /// The usable devices, each with the name of UCX's nearest transport. Open MPI chooses UCX by these.
    pub fn resources(&self) -> Vec<(&'static str, String)> {
        let mut resources = vec![("self", "memory".to_owned())];
        for transport in self.inner.transports().into_iter().filter(|transport| transport.unavailable.is_none()) {
            let devices = transport.devices.iter().filter(|device| device.unusable.is_none());
            resources.extend(devices.map(|device| (ucx_name(transport.name), device.name.clone())));
            resources.extend(transport.devices.is_empty().then(|| (ucx_name(transport.name), "memory".to_owned())));
        }
        resources
    }
}

/// The name of UCX's nearest transport to one of ours.
pub fn ucx_name(transport: &'static str) -> &'static str {
    match transport {
        "shm" => "posix",
        "verbs" => "rc_verbs",
        "mlx5" => "rc_mlx5",
        same => same,
    }
}

#[cold]
#[inline(never)]
fn lacks_feature(feature: u64) -> Status {
    let names = ["TAG", "RMA", "AMO32", "AMO64", "WAKEUP", "STREAM", "AM"];
    let name = names.get(feature.trailing_zeros() as usize).unwrap_or(&"");
    Status::INVALID_PARAM.because(format_args!("the context was made without UCP_FEATURE_{name}"))
}

/// Refuses memory that a CPU cannot reach.
#[inline]
pub fn check_memory_type(memory_type: Option<c_uint>) -> Result {
    // The number of the unknown type has grown with UCX's versions.
    match memory_type {
        None | Some(UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN | 5 | 6 | 9) => Ok(()),
        Some(other) => {
            Err(Status::UNSUPPORTED.because(format_args!("weftline knows host memory alone, not type {other}")))
        }
    }
}

fn open(translation: &Translation) -> Result<weftline::Context> {
    let settings = translation.settings.iter();
    let builder = settings
        .clone()
        .fold(weftline::builder().allow_cache_thread(), |builder, (name, (value, _))| builder.set(name, value));
    let origin = |text: &str| {
        let named = settings.clone().filter(|(name, _)| text.contains(**name));
        named.map(|(name, (_, variable))| format!("; {name} stands for {variable}")).collect::<String>()
    };
    let context =
        builder.build().map_err(|error| settings::refuse(format!("{error}{}", origin(&error.to_string()))))?;
    let reasons = context.transports().into_iter().map(|it| Some(format!("\n  {}: {}", it.name, it.unavailable?)));
    match reasons.collect::<Option<String>>() {
        Some(reasons) => {
            Err(Status::NO_DEVICE.because(format!("no transport can be used{}{reasons}", origin(&reasons))))
        }
        None => Ok(context),
    }
}

/// An MPI process may have further contexts, such as UCC's, whose tags are of another kind. The sender mask tells them
/// apart.
fn tag_layout(sender_mask: Option<u64>) -> Option<TagLayout> {
    const OPEN_MPI_SENDER_MASK: u64 = 0x8000_00ff_ffff_ffff;
    match sender_mask {
        Some(OPEN_MPI_SENDER_MASK) => Some(TagLayout::OpenMpiUcx),
        Some(_) => None,
        None => TagLayout::of_loaded_mpi(None, Some(TagLayout::MpichUcx)),
    }
}

fn start_log(config: &Config) -> Result<Translation> {
    static REPORTED: Once = Once::new();
    if let Err(error) = weftline::log_to_stderr_or(settings::log_level(config).map_err(settings::refuse)?) {
        // There is no log in which to say it.
        _ = std::io::Write::write_all(&mut std::io::stderr(), format!("weftline: {error}\n").as_bytes());
        return Err(Status::INVALID_PARAM);
    }
    let translation = settings::translate(config, &Host::here()).map_err(settings::refuse)?;
    REPORTED.call_once(|| {
        tracing::info!(target: "weftline", "weftline {} serves as libucp", env!("CARGO_PKG_VERSION"));
        translation.warnings.iter().for_each(|warning| tracing::warn!(target: "weftline", "{warning}"));
        if !translation.ignored.is_empty() {
            tracing::info!(target: "weftline", "ignored, since they tune UCX: {}", translation.ignored.join(", "));
        }
    });
    Ok(translation)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    major.write(UCP_API_MAJOR);
    minor.write(UCP_API_MINOR);
    release.write(0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: Option<Masked<LibraryAttr>>) -> Status {
    status(|| attr.require("structure of attributes").map(|attr| attr.max_thread_level().set(UCS_THREAD_MODE_MULTI)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    _major: c_uint,
    _minor: c_uint,
    params: Option<Masked<ContextParams>>,
    config: Option<&Config>,
    out: Out<*const Context>,
) -> Status {
    status(|| {
        let translation = start_log(&config.cloned().map_or_else(|| Config::read(None, None), Ok)?)?;
        let (params, out) = (params.require("structure of parameters")?, out.require("room for the context")?);
        let features = params.features().require("UCP_PARAM_FIELD_FEATURES")?;
        if features == 0 {
            return Err(Status::INVALID_PARAM.because("the context asks for no feature"));
        }
        let (init, cleanup) = (params.request_init().get().flatten(), params.request_cleanup().get().flatten());
        let context = Context {
            request_layout: request::Layout::new(params.request_size().get().unwrap_or(0), init, cleanup)?,
            inner: open(&translation)?,
            features,
            is_self_only: translation.is_self_only,
            tag_layout: tag_layout(params.tag_sender_mask().get()),
            is_shared: params.mt_workers_shared().get().is_some_and(|shared| shared != 0),
            name: params.name().get().and_then(Text::get).unwrap_or_else(|| "weftline".into()),
        };
        out.write(Arc::into_raw(Arc::new(context)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_cleanup(context: *const Context) {
    // SAFETY: the caller gives up the count that `ucp_init_version` gave it.
    void(|| (!context.is_null()).then(|| drop(unsafe { Arc::from_raw(context) })).require("context"));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: Option<&Context>, attr: Option<Masked<ContextAttr>>) -> Status {
    status(|| {
        let (context, attr) = (context.require("context")?, attr.require("structure of attributes")?);
        attr.request_size().set(request::HEADER);
        attr.thread_mode().set(if context.is_shared { UCS_THREAD_MODE_MULTI } else { UCS_THREAD_MODE_SINGLE });
        attr.memory_types().set(1 << UCS_MEMORY_TYPE_HOST);
        attr.name().set(name(&context.name));
        attr.device_counter_size().set(size_of::<u64>());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: Option<&Context>, stream: File) {
    void(|| {
        let mut text = format!("#\n# UCP context of weftline {}\n#\n", env!("CARGO_PKG_VERSION"));
        for (at, (transport, device)) in context.require("context")?.resources().iter().enumerate() {
            _ = writeln!(text, "#      resource {at:<2} :  md {at:<2} dev {at:<2} flags -- {transport}/{device}");
        }
        stream.print(&(text + "#\n"));
        Ok(())
    });
}
