//! The way back from a boxed callback to its own type.

use std::any::{Any, TypeId};

/// `Any` for the types that borrow nothing. A callback of a scope may borrow, so `Any` itself cannot be required.
pub trait Erased {
    #[doc(hidden)]
    fn erased_type(&self) -> TypeId
    where
        Self: 'static;

    #[doc(hidden)]
    fn erased_box(self: Box<Self>) -> Box<dyn Any>
    where
        Self: 'static;
}

impl<T> Erased for T {
    fn erased_type(&self) -> TypeId
    where
        Self: 'static,
    {
        TypeId::of::<T>()
    }

    fn erased_box(self: Box<Self>) -> Box<dyn Any>
    where
        Self: 'static,
    {
        self
    }
}

/// The `T` in `boxed`, or `boxed` again if it holds another type.
pub fn downcast<T: 'static, E: Erased + ?Sized + 'static>(boxed: Box<E>) -> Result<Box<T>, Box<E>> {
    if E::erased_type(&boxed) != TypeId::of::<T>() {
        return Err(boxed);
    }
    Ok(E::erased_box(boxed).downcast().expect("its type was just compared"))
}
