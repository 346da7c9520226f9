//! Finds a vendor's libraries at run time, and the functions in them.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;
use proofmark_protocol::Problem;

use crate::Result;
use crate::vendor::Vendor;

/// A ROCm from which only the compiler is taken, since `ROCM_PATH` changes the runtime too.
const HIPRTC_ROOT: &str = "PROOFMARK_HIPRTC";

#[derive(Clone, Copy)]
pub struct SharedLibrary(&'static Library);

impl SharedLibrary {
    /// Looks under the toolkit's own variable, then on the loader's path, then in the usual place.
    pub fn open(vendor: Vendor, stem: &str, versions: &[&str]) -> Result<Self> {
        let (toolkit_root, usual, lib) = vendor
            .choose(("ROCM_PATH", "/opt/rocm", "lib"), ("CUDA_PATH", "/usr/local/cuda", "lib64"));
        let is_hiprtc = matches!(stem, "libhiprtc" | "libamd_comgr");
        let variables = if is_hiprtc { &[HIPRTC_ROOT, toolkit_root][..] } else { &[toolkit_root] };
        let variable = variables[0];
        let chosen = variables.iter().filter_map(std::env::var_os);
        let chosen = chosen.map(|root| PathBuf::from(root).join(lib));
        let folders = chosen.chain([PathBuf::new(), PathBuf::from(usual).join(lib)]);
        let mut complaint = None;
        for folder in folders {
            for version in versions.iter().chain(&[""]) {
                let path = folder.join(format!("{stem}.so{version}"));
                // SAFETY: these are the vendor's libraries, whose initialisers may run at any time.
                match unsafe { Library::new(&path) } {
                    // They are never unloaded: they leave threads and exit handlers behind.
                    Ok(library) => return Ok(Self(Box::leak(Box::new(library)))),
                    Err(why) if path.is_absolute() && path.exists() => complaint = Some(why),
                    Err(_) => {}
                }
            }
        }
        let toolkit = vendor.choose("ROCm 6.3 or later", "the NVIDIA driver and CUDA 12 or later");
        let why = complaint.map(|why| format!(" ({why})")).unwrap_or_default();
        Err(Problem::absent(format!(
            "cannot load {stem}.so{why}: install {toolkit}, or set {variable}"
        )))
    }

    /// This binary, and the libraries that it was linked with.
    #[cfg(feature = "hip-sys")]
    pub fn linked() -> Self {
        Self(Box::leak(Box::new(libloading::os::unix::Library::this().into())))
    }

    /// Returns the real file that holds a symbol. Its name has the library's full version.
    pub fn file_of(self, symbol: &str) -> Result<PathBuf> {
        // SAFETY: the symbol is only an address here. `dladdr` fills `info`, and the name that it
        // points to lasts as long as the library.
        let name = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            let found = libc::dladdr(self.function::<*const c_void>(symbol)?, &mut info) != 0;
            if found { CStr::from_ptr(info.dli_fname) } else { c"" }
        };
        let path = Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize();
        path.map_err(|why| Problem::failed(format!("cannot find the library of {symbol}: {why}")))
    }

    /// # Safety
    /// `F` must be the symbol's true type.
    pub unsafe fn function<F: Copy>(self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.0.get::<F>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|why| {
            Problem::absent(format!("the GPU library has no {name}, so it is too old: {why}"))
        })
    }
}

#[cfg(feature = "hip-sys")]
macro_rules! inferred {
    ($type:ty) => {
        _
    };
}
#[cfg(feature = "hip-sys")]
pub(super) use inferred;

/// Declares a table of C functions that both vendors offer with one signature under two names.
/// Under the given attribute, it can also be filled from the `hip-sys` bindings.
macro_rules! function_table {
    (#[$linkable:meta] $table:ident { $($field:ident: $hip:ident | $cuda:ident ($($argument:ty),*);)* }) => {
        pub struct $table {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
        }

        impl $table {
            #[$linkable]
            pub fn linked() -> Self {
                Self {
                    $($field: super::linked::same_abi(
                        hip_sys::hiprt::$hip as unsafe extern "C" fn($(super::library::inferred!($argument)),*) -> _
                    ),)*
                }
            }
            pub fn bind(vendor: Vendor, library: SharedLibrary) -> Result<Self> {
                // SAFETY: each signature is the one in both vendors' headers.
                unsafe {
                    Ok(Self {
                        $($field: library.function(vendor.choose(stringify!($hip), stringify!($cuda)))?,)*
                    })
                }
            }
        }
    };
}
pub(super) use function_table;
