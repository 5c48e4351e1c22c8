//! `wasi:config/store`, which is the same in each of its versions.

use wasmtime::component::{ComponentType, Linker, Lower};

use crate::plugin::CONFIG_INTERFACES;
use crate::store::Seat;

#[derive(ComponentType, Lower)]
#[component(variant)]
#[expect(
    dead_code,
    reason = "the type must match the interface, though values in memory never fail"
)]
enum StoreError {
    #[component(name = "upstream")]
    Upstream(String),
    #[component(name = "io")]
    Io(String),
}

pub(super) fn link(linker: &mut Linker<Seat>) -> wasmtime::Result<()> {
    for name in CONFIG_INTERFACES {
        let mut interface = linker.instance(name)?;
        interface.func_wrap("get", |mut store, (key,): (String,)| {
            let found =
                store.data_mut().guest().grants.config.iter().find(|(name, _)| *name == key);
            Ok((Ok::<_, StoreError>(found.map(|(_, value)| value.clone())),))
        })?;
        interface.func_wrap("get-all", |mut store, ()| {
            Ok((Ok::<_, StoreError>(store.data_mut().guest().grants.config.clone()),))
        })?;
    }
    Ok(())
}
