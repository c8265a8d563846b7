//! Random programs of collective calls, against what one process works out by itself.
//!
//! All members draw the same program from the seed. Each draws the form of each call alone, and
//! leaves some requests under way while it makes later calls.

use std::ops::Range;

use fastrand::Rng;
use taglane::reduce::{Commutative, Max, Ordered, Sum};
use taglane::{Communicator, Worker};
use taglane_tests::{Job, fabric, net, on_every_transport, on_transports, seeds};

/// Its 12 bytes divide no piece or line. It stands for the matrix `[[a, b], [0, c]]`.
type Cell = [u32; 3];

fn multiply([a, b, c]: Cell, [d, e, f]: Cell) -> Cell {
    let corner = a.wrapping_mul(e).wrapping_add(b.wrapping_mul(f));
    [a.wrapping_mul(d), corner, c.wrapping_mul(f)]
}

fn add(left: Cell, right: Cell) -> Cell {
    [0, 1, 2].map(|index| left[index].wrapping_add(right[index]))
}

/// What an output holds where nothing has been written.
const UNTOUCHED: Cell = [0xdead; 3];

/// Waits for a call, and gives its output.
type Pending = Box<dyn FnOnce() -> Vec<Cell>>;

/// One call, as all members see it.
#[derive(Clone, Copy, Debug)]
struct Case {
    seed: u64,
    operation: u32,
    size: u32,
    root: u32,
    len: usize,
}

const OPERATIONS: u32 = 15;

impl Case {
    /// Some elements of a rank's input. The odd diagonal keeps every product from becoming zero.
    fn input(self, rank: u32, range: Range<usize>) -> Vec<Cell> {
        let cell = |index: usize| {
            let mixed = (self.seed ^ u64::from(rank) << 32 ^ index as u64)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            [
                (mixed >> 32) as u32 | 1,
                (mixed >> 16) as u32,
                (mixed >> 24) as u32 | 1,
            ]
        };
        range.map(cell).collect()
    }

    /// How many elements go from one rank to another, in a call with counts. A third are empty.
    fn count(self, from: u32, to: u32) -> usize {
        let mut rng = Rng::with_seed(self.seed ^ u64::from(from) << 40 ^ u64::from(to) << 20);
        usize::from(rng.u8(..3) != 0) * rng.usize(..=self.len)
    }

    fn counts(self, count: impl Fn(u32) -> usize) -> Vec<usize> {
        (0..self.size).map(count).collect()
    }

    fn joined(self, part: impl Fn(u32) -> Vec<Cell>) -> Vec<Cell> {
        (0..self.size).flat_map(part).collect()
    }

    /// The reduction of the first so many ranks.
    fn folded(self, ranks: u32, operation: fn(Cell, Cell) -> Cell) -> Option<Vec<Cell>> {
        let join = |left: Vec<Cell>, right: Vec<Cell>| {
            left.into_iter()
                .zip(right)
                .map(|(a, b)| operation(a, b))
                .collect()
        };
        (0..ranks)
            .map(|rank| self.input(rank, 0..self.len))
            .reduce(join)
    }

    /// The block of `from`'s input that has a number, among blocks of the given lengths.
    fn block(self, from: u32, counts: &[usize], number: u32) -> Vec<Cell> {
        let start = counts[..number as usize].iter().sum::<usize>();
        self.input(from, start..start + counts[number as usize])
    }

    /// Makes the call twice in a form. Gives the second, and what its output must be.
    fn make(self, group: &Communicator, form: u32) -> (Pending, Vec<Cell>) {
        let (
            Self {
                size, root, len, ..
            },
            rank,
        ) = (self, group.rank());
        let (mine, is_root) = (self.input(rank, 0..len), rank == root);
        macro_rules! one {
            ($blocking:ident $started:ident $made:ident ($($argument:expr),*), $expected:expr) => {{
                let expected = $expected;
                let pending: Pending = match form {
                    0 => {
                        let mut data = mine.clone();
                        group.$blocking(&mut mine.clone(), $($argument),*).unwrap();
                        group.$blocking(&mut data, $($argument),*).unwrap();
                        Box::new(move || data)
                    }
                    1 => {
                        drop(group.$started(mine.clone(), $($argument),*).unwrap());
                        let request = group.$started(mine.clone(), $($argument),*).unwrap();
                        Box::new(move || request.finish().unwrap().0)
                    }
                    _ => {
                        let mut request = group.$made(vec![UNTOUCHED; len], $($argument),*).unwrap();
                        request.start().unwrap();
                        request.wait().unwrap();
                        request.buffer_mut().unwrap().copy_from_slice(&mine);
                        request.start().unwrap();
                        Box::new(move || request.wait().and_then(|_| request.buffer()).unwrap().to_vec())
                    }
                };
                (pending, expected)
            }};
        }
        macro_rules! two {
            ($blocking:ident $started:ident $made:ident ($($argument:expr),*), $input:expr, $expected:expr) => {{
                let (input, expected): (Vec<Cell>, Vec<Cell>) = ($input, $expected);
                let mut output = vec![UNTOUCHED; expected.len()];
                let pending: Pending = match form {
                    0 => {
                        group.$blocking(&input, &mut output.clone(), $($argument),*).unwrap();
                        group.$blocking(&input, &mut output, $($argument),*).unwrap();
                        Box::new(move || output)
                    }
                    1 => {
                        drop(group.$started(input.clone(), output.clone(), $($argument),*).unwrap());
                        let request = group.$started(input, output, $($argument),*).unwrap();
                        Box::new(move || request.finish().unwrap().0.1)
                    }
                    _ => {
                        let mut request = group.$made(vec![UNTOUCHED; input.len()], output, $($argument),*).unwrap();
                        request.start().unwrap();
                        request.wait().unwrap();
                        request.input_mut().unwrap().copy_from_slice(&input);
                        request.start().unwrap();
                        Box::new(move || request.wait().and_then(|_| request.output()).unwrap().to_vec())
                    }
                };
                (pending, expected)
            }};
        }
        let reduced = |ranks, operation| self.folded(ranks, operation).unwrap_or(mine.clone());
        let on_root = |data: &dyn Fn() -> Vec<Cell>| if is_root { data() } else { Vec::new() };
        let (equal, counts) = (
            self.counts(|_| len),
            self.counts(|rank| self.count(rank, 0)),
        );
        let gathered =
            |counts: &[usize]| self.joined(|from| self.input(from, 0..counts[from as usize]));
        let (part, total) = (
            self.input(rank, 0..counts[rank as usize]),
            counts.iter().sum::<usize>(),
        );
        let for_root = if is_root { &counts[..] } else { &[] };
        let (ordered, commutative) = (Ordered(multiply), Commutative(add));
        match self.operation {
            0 => one!(broadcast ibroadcast broadcast_init (root), self.input(root, 0..len)),
            1 => one!(allreduce iallreduce allreduce_init (ordered), reduced(size, multiply)),
            2 => one!(allreduce iallreduce allreduce_init (commutative), reduced(size, add)),
            3 => {
                one!(reduce ireduce reduce_init (ordered, root), reduced(size * u32::from(is_root), multiply))
            }
            4 => {
                one!(reduce ireduce reduce_init (commutative, root), reduced(size * u32::from(is_root), add))
            }
            5 => one!(scan iscan scan_init (ordered), reduced(rank + 1, multiply)),
            6 => {
                one!(exclusive_scan iexclusive_scan exclusive_scan_init (ordered), reduced(rank, multiply))
            }
            7 => {
                two!(gather igather gather_init (root), mine.clone(), on_root(&|| gathered(&equal)))
            }
            8 => {
                two!(gatherv igatherv gatherv_init (for_root, root), part, on_root(&|| gathered(&counts)))
            }
            9 => {
                two!(scatter iscatter scatter_init (root), on_root(&|| self.input(root, 0..len * size as usize)), self.block(root, &equal, rank))
            }
            10 => {
                two!(scatterv iscatterv scatterv_init (for_root, root), on_root(&|| self.input(root, 0..total)), self.block(root, &counts, rank))
            }
            11 => two!(allgather iallgather allgather_init (), mine.clone(), gathered(&equal)),
            12 => two!(allgatherv iallgatherv allgatherv_init (&counts), part, gathered(&counts)),
            13 => {
                two!(alltoall ialltoall alltoall_init (), self.input(rank, 0..len * size as usize), self.joined(|from| self.block(from, &equal, rank)))
            }
            _ => {
                let sent_by = |from| self.counts(|to| self.count(from, to));
                let (sent, received) = (sent_by(rank), self.counts(|from| self.count(from, rank)));
                let expected = self.joined(|from| self.block(from, &sent_by(from), rank));
                two!(alltoallv ialltoallv alltoallv_init (&sent, &received), self.input(rank, 0..sent.iter().sum()), expected)
            }
        }
    }
}

/// Lengths in elements, on both sides of each limit at which the algorithms change.
pub const SHORT: &[usize] = &[0, 1, 2, 7, 18, 19, 21, 22, 85, 86, 341, 342];
pub const LONG: &[usize] = &[342, 1000, 2730, 2731, 6000, 12_000];

/// Makes each operation once, with one of the lengths, in a random order.
pub fn check_program(group: &Communicator, seed: u64, lengths: &[usize]) {
    let (mut rng, mut own) = (
        Rng::with_seed(seed),
        Rng::with_seed(seed ^ u64::from(group.rank() + 1) << 32),
    );
    let mut operations = Vec::from_iter(0..OPERATIONS);
    rng.shuffle(&mut operations);
    check_operations(group, (&mut rng, &mut own), &operations, lengths);
}

fn check_operations(
    group: &Communicator,
    (rng, own): (&mut Rng, &mut Rng),
    operations: &[u32],
    lengths: &[usize],
) {
    let (size, mut open) = (group.size(), Vec::new());
    for (index, &operation) in operations.iter().enumerate() {
        let case = Case {
            seed: rng.u64(..),
            operation,
            size,
            root: rng.u32(..size),
            len: lengths[rng.usize(..lengths.len())],
        };
        open.push((case, case.make(group, own.u32(..3))));
        if rng.u8(..4) == 0 {
            match own.bool() {
                true => group.barrier().unwrap(),
                false => group.ibarrier().unwrap().detach(),
            }
        }
        while !open.is_empty() && (own.bool() || index + 1 == operations.len()) {
            let (case, (pending, expected)) = open.swap_remove(own.usize(..open.len()));
            let found = pending();
            let wrong = found.iter().zip(&expected).position(|(a, b)| a != b);
            assert_eq!(
                (wrong, found.len()),
                (None, expected.len()),
                "rank {} in {case:?}",
                group.rank()
            );
        }
    }
}

/// A broadcast and the reductions, with more data than one segment has.
pub fn check_segments(group: &Communicator, seed: u64) {
    let (mut rng, mut own) = (
        Rng::with_seed(seed),
        Rng::with_seed(seed ^ u64::from(group.rank())),
    );
    check_operations(group, (&mut rng, &mut own), &[0, 1, 4, 6], &[45_000]);
}

/// A sum whose bits depend on its order is the same on every member, and in every form.
pub fn check_bits(group: &Communicator, len: usize) -> Vec<u64> {
    let mut rng = Rng::with_seed(group.rank().into());
    let terms = Vec::from_iter((0..len).map(|_| (rng.f64() - 0.5) * 10f64.powi(rng.i32(-8..8))));
    let (mut blocking, started) = (terms.clone(), group.iallreduce(terms, Sum).unwrap());
    group.allreduce(&mut blocking, Sum).unwrap();
    let bits = |sums: Vec<f64>| Vec::from_iter(sums.into_iter().map(f64::to_bits));
    let (own, mut greatest) = (bits(blocking), bits(started.finish().unwrap().0));
    assert_eq!(own, greatest);
    group.allreduce(&mut greatest, Max).unwrap();
    assert_eq!(own, greatest);
    own
}

/// The world is cut into two communicators in each way, with its ranks shuffled. With 9 ranks that
/// makes every size from 1 to 9.
pub fn check_every_size(world: &Communicator, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    for cut in 0..=world.size() / 2 {
        let mut keys = Vec::from_iter(0..world.size());
        if cut != 0 {
            rng.shuffle(&mut keys);
        }
        let key = keys[world.rank() as usize];
        let group = world
            .split(Some((key < cut).into()), key as i32)
            .unwrap()
            .unwrap();
        check_program(&group, rng.u64(..), SHORT);
        check_bits(&group, 3);
    }
}

/// The fabric's own seed goes round already. Other transports get one from their names.
fn each_seed() -> impl Iterator<Item = u64> {
    let name = format!("{:?}{}", fabric(), net().name);
    let base = name.bytes().fold(0u64, |sum, byte| {
        sum.wrapping_mul(131).wrapping_add(byte.into())
    });
    seeds(1)
        .take(if fabric().is_some() { 1 } else { usize::MAX })
        .map(move |seed| base ^ seed)
}

fn short_calls_agree_with_the_model(worker: &Worker) {
    each_seed().for_each(|seed| check_every_size(worker.world(), seed));
}

fn long_calls_agree_with_the_model(worker: &Worker) {
    for seed in each_seed() {
        check_program(worker.world(), seed, LONG);
        check_bits(worker.world(), 5000);
    }
}

on_every_transport!(Job::new(9).with_seeds(3) => short_calls_agree_with_the_model);
on_every_transport!(Job::new(3) => long_calls_agree_with_the_model);
on_transports!([sim] Job::new(7).with_seeds(1).with(|it| it.eager_limit = Some(0)) =>
    no_schedule_needs_its_sends_buffered = |worker| {
        check_program(worker.world(), 0, SHORT);
        check_program(worker.world(), 1, &LONG[3..5]);
    }
);
on_transports!([ucx_tcp ofi_tcp] Job::new(5).with_hosts(2) =>
    calls_on_two_hosts_agree_with_the_model = |worker| {
        check_program(worker.world(), 0, SHORT);
        long_calls_agree_with_the_model(worker);
    }
);
// A post has the blocks of four, three, two and one members, and then pieces whose last is short or long.
on_transports!([shm] Job::new(5) => an_alltoall_in_many_rounds_agrees_with_the_model = |worker| {
    let (mut rng, mut own) = (Rng::with_seed(0), Rng::with_seed(worker.world().rank().into()));
    for len in [600, 900, 1300, 2730, 2731, 6000] {
        check_operations(worker.world(), (&mut rng, &mut own), &[13, 2], &[len]);
    }
});
// The last rank has no siblings on two levels of the tree, and its copies lie end to end.
on_transports!([sim] Job::new(17).with_seeds(1) => a_lone_branch_of_a_tree_is_reduced = |worker| {
    let (world, mut data) = (worker.world(), [1u64 << worker.world().rank(); 8]);
    world.reduce(&mut data, Sum, 0).unwrap();
    assert!(world.rank() != 0 || data == [(1 << 17) - 1; 8]);
});
on_transports!([loopback] Job::new(1).silent() => calls_of_one_rank_agree_with_the_model = |worker| {
    short_calls_agree_with_the_model(worker);
    long_calls_agree_with_the_model(worker);
});
on_transports!([shm sim] Job::new(3).with_seeds(1) => segments_agree_with_the_model = |worker| {
    each_seed().for_each(|seed| check_segments(worker.world(), seed));
});
