//! What runs the futures of a case: tokio with the feature of that name, and otherwise a bare loop.

pub use chosen::Executor;

#[cfg(feature = "tokio")]
mod chosen {
    pub struct Executor(tokio::runtime::Runtime);

    impl Executor {
        pub fn new() -> std::io::Result<Self> {
            let mut builder = tokio::runtime::Builder::new_current_thread();
            builder.enable_all().build().map(Self)
        }

        pub fn block_on<F: Future>(&self, future: F) -> F::Output {
            self.0.block_on(future)
        }
    }
}

#[cfg(not(feature = "tokio"))]
mod chosen {
    use std::sync::Arc;
    use std::task::{Context, Poll, Wake, Waker};
    use std::thread::Thread;

    pub struct Executor(Waker);

    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    impl Executor {
        pub fn new() -> std::io::Result<Self> {
            Ok(Self(Arc::new(Unpark(std::thread::current())).into()))
        }

        pub fn block_on<F: Future>(&self, future: F) -> F::Output {
            let mut future = std::pin::pin!(future);
            loop {
                match future.as_mut().poll(&mut Context::from_waker(&self.0)) {
                    Poll::Ready(output) => return output,
                    Poll::Pending => std::thread::park(),
                }
            }
        }
    }
}
