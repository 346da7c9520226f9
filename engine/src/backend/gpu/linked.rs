//! With the `hip-sys` feature, the HIP function table comes from those bindings, at link time.
//!
//! They were generated from HIP's headers, so this also checks the table's own signatures: it
//! compiles only if each argument is passed in the same way in both.

use std::ffi::c_int;

use hip_sys::hiprt::{hipError_t, hipStreamCaptureMode};

/// How a type is passed in a C call.
pub trait Abi {
    type Class;
}

macro_rules! classes {
    ($($type:ty => $class:ty),*) => { $(impl Abi for $type { type Class = $class; })* };
}
classes!(c_int => i32, u32 => u32, usize => usize, u64 => u64, hipError_t => i32, hipStreamCaptureMode => u32);

impl<T> Abi for *mut T {
    type Class = *mut ();
}

impl<T> Abi for *const T {
    type Class = *mut ();
}

macro_rules! functions {
    ($(($($argument:ident)*))*) => {$(
        impl<R: Abi, $($argument: Abi),*> Abi for unsafe extern "C" fn($($argument),*) -> R {
            type Class = (R::Class, $($argument::Class),*);
        }
    )*};
}
functions!((A) (A B) (A B C) (A B C D) (A B C D E F G H I J K));

pub fn same_abi<F: Abi + Copy, G: Abi<Class = F::Class>>(function: F) -> G {
    // SAFETY: only function pointers have such classes, and these two are called in the same way.
    unsafe { std::mem::transmute_copy(&function) }
}
