//! The MPI bootstrap and its example, under Open MPI's `mpirun`. `make test-mpi` runs these.

use std::env;
use std::process::{Command, Stdio};

use mpi::topology::Color;
use mpi::traits::{Communicator, CommunicatorCollectives};
use taglane::bootstrap::{Bootstrap, Mpi};
use taglane::{Settings, Worker, wait_all};

/// Runs four ranks, and gives what they printed.
fn mpirun(configure: impl FnOnce(&mut Command) -> &mut Command) -> String {
    let mut command = Command::new("mpirun");
    command.args(["--oversubscribe", "--timeout", "120", "-n", "4"]);
    command.stdin(Stdio::null()).envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,vader"),
        ("OMPI_MCA_oob_tcp_if_include", "lo"),
        ("UCX_NET_DEVICES", "lo"),
        ("FI_TCP_IFACE", "lo"),
    ]);
    let output = configure(&mut command).output().expect("mpirun starts");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

#[test]
fn the_example_runs_on_each_transport() {
    let test = env::current_exe().unwrap();
    let example = test.parent().unwrap().with_file_name("examples/with_mpi");
    assert!(
        example.exists(),
        "build the example, as `make test-mpi` does"
    );
    for (setting, used) in [("", "shm"), ("ucx", "ucx"), ("ofi", "ofi")] {
        let settings = [("TAGLANE_TRANSPORTS", setting), ("TAGLANE_STATS", "1")];
        let text = mpirun(|command| command.arg(&example).envs(settings));
        for rank in 0..4 {
            let result = format!("rank {rank} of 4: got {} back, and the sum is 10", rank + 1);
            assert!(text.contains(&result), "{text}");
            let traffic = format!("rank={rank} transport={used} ");
            assert!(text.contains(&traffic), "{text}");
        }
    }
}

#[test]
fn any_intracommunicator_makes_a_job() {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_none() {
        let name = "any_intracommunicator_makes_a_job";
        let test = env::current_exe().unwrap();
        let text = mpirun(|command| command.arg(test).args(["--exact", name, "--nocapture"]));
        return assert_eq!(text.matches("outlived MPI").count(), 4, "{text}");
    }
    let universe = mpi::initialize().unwrap();
    let worker = {
        let world = universe.world();
        pieces_may_be_empty_or_long(&world);
        one_failure_reaches_every_rank(&world);

        // Two jobs of two ranks, each numbered against MPI's world.
        let color = Color::with_value(world.rank() % 2);
        let half = world.split_by_color_with_key(color, -world.rank()).unwrap();
        an_intercommunicator_is_refused(&world, &half);
        let worker = Worker::new(&mut Mpi::new(&half).unwrap(), Settings::default()).unwrap();
        assert_eq!(worker.world().rank(), u32::from(world.rank() < 2));
        assert_eq!(worker.world().size(), 2);
        world.barrier();
        worker
    };
    let mine = universe.world().rank();
    drop(universe);

    let (pair, other) = (worker.world(), 1 - worker.world().rank());
    let mut both = [
        pair.recv_init(vec![-1], other, 0).unwrap(),
        pair.send_init(vec![mine], other, 0).unwrap(),
    ];
    taglane::start_all(&mut both).unwrap();
    wait_all(&both).unwrap();
    assert_eq!(both[0].buffer().unwrap()[0], mine ^ 2);
    println!("the worker outlived MPI");
}

fn pieces_may_be_empty_or_long(world: &impl Communicator) {
    let mut bootstrap = Mpi::new(world).unwrap();
    for lengths in [[0; 4], [0, 1, 100_000, 0], [7, 0, 0, 3]] {
        let all: Vec<_> = (0..4).map(|r| vec![r as u8 + 1; lengths[r]]).collect();
        let mine = &all[bootstrap.rank() as usize];
        assert_eq!(bootstrap.all_gather(mine).unwrap(), all);
    }
}

fn one_failure_reaches_every_rank(world: &impl Communicator) {
    let mut settings = Settings::default();
    settings.ring_size = (world.rank() == 2).then_some(3);
    let error = Worker::new(&mut Mpi::new(world).unwrap(), settings).unwrap_err();
    assert!(error.to_string().contains("TAGLANE_RING_SIZE"), "{error}");
}

#[allow(unsafe_code)]
fn an_intercommunicator_is_refused(world: &impl Communicator, half: &impl Communicator) {
    let other_leader = 3 - world.rank() % 2;
    let (world, half) = (world.as_raw(), half.as_raw());
    let mut raw = world;
    // SAFETY: both communicators are live, and the call leaves a new intercommunicator in `raw`.
    let inter = unsafe {
        mpi::ffi::MPI_Intercomm_create(half, 0, world, other_leader, 0, &mut raw);
        mpi::topology::InterCommunicator::try_from_raw(raw).unwrap()
    };
    let error = Mpi::new(&inter).unwrap_err();
    assert!(error.to_string().contains("intercommunicator"), "{error}");
}
