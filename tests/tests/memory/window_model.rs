//! Random programs of every kind of access, checked against a serial model.
//!
//! All ranks draw the same program from one seed. In each epoch every part is cut into segments. A
//! segment belongs to one origin, or else takes one commutative operation from all, so the program
//! has one result although the ranks run at once.

use std::fmt::Debug;
use std::ops::Range;

use fastrand::Rng;
use taglane::{
    AccessGroup, Atomic, AtomicElement, Communicator, Layout, LockMode, Request, Target, Window,
    Worker,
};
use taglane_tests::{net, on_every_transport, on_transports, seeds};

use crate::job;

/// An element type, with the model's own arithmetic.
trait Number: AtomicElement + Debug + PartialOrd + Default {
    const IS_FLOAT: bool;
    fn draw(rng: &mut Rng) -> Self;
    fn combine(self, op: Atomic<Self>, operand: Self) -> Self;
}

macro_rules! numbers {
    ($is_float:literal, |$rng:ident| $draw:expr, |$op:ident, $a:ident, $b:ident| $rest:expr, $($type:ty)+) => {$(
        impl Number for $type {
            const IS_FLOAT: bool = $is_float;

            fn draw($rng: &mut Rng) -> Self {
                $draw as Self
            }

            fn combine(self, $op: Atomic<Self>, $b: Self) -> Self {
                let $a = self;
                match $op {
                    Atomic::Read => $a,
                    Atomic::Swap => $b,
                    Atomic::CompareSwap(expected) => if $a == expected { $b } else { $a },
                    Atomic::Min => if $b < $a { $b } else { $a },
                    Atomic::Max => if $b > $a { $b } else { $a },
                    _ => $rest,
                }
            }
        }
    )+};
}

numbers!(false, |rng| rng.i64(..) >> rng.u32(..64), |op, a, b| match op {
    Atomic::And => a & b,
    Atomic::Or => a | b,
    Atomic::Xor => a ^ b,
    _ => a.wrapping_add(b),
}, i32 u32 i64 u64);
// Small whole numbers add up to the same sum in any order.
numbers!(true, |rng| rng.i32(-99..100), |op, a, b| a + b, f32 f64);

enum Action<T> {
    Put(Option<Layout<T>>),
    Get(Option<Layout<T>>),
    Accumulate(Atomic<T>),
    GetAccumulate(Atomic<T>),
}

struct Step<T> {
    origin: u32,
    rank: u32,
    offset: usize,
    action: Action<T>,
    /// The buffer before the access, and after it.
    before: Vec<T>,
    after: Vec<T>,
    /// Blocking, blocking with gaps in the buffer, with a request, or in a group.
    style: u8,
}

/// A layout inside `len` elements, and the elements that it chooses.
fn draw_layout<T>(rng: &mut Rng, len: usize) -> (Option<Layout<T>>, Vec<usize>) {
    match rng.u8(..4) {
        0 => (None, (0..len).collect()),
        1 => {
            let mut ranges = draw_segments(rng, len, 40);
            rng.shuffle(&mut ranges);
            ranges.truncate(rng.usize(..=ranges.len()));
            let layout = Layout::gathered(ranges.clone()).unwrap();
            (Some(layout), ranges.into_iter().flatten().collect())
        }
        _ => {
            let block = [1, 1, 3, 130][rng.usize(..4)].min(len);
            let (mut dimensions, mut extent) = (Vec::new(), block);
            while dimensions.len() < 4 && 2 * extent + 2 <= len {
                let stride = extent + rng.usize(..3);
                let count = rng.usize(1..=((len - extent) / stride + 1).min(20));
                dimensions.push((count, stride));
                extent += (count - 1) * stride;
            }
            rng.shuffle(&mut dimensions);
            let start = rng.usize(..=len - extent);
            let mut chosen: Vec<usize> = (start..start + block).collect();
            for &(count, stride) in &dimensions {
                let shifted = |step| chosen.iter().map(move |at| at + step * stride);
                chosen = (0..count).flat_map(shifted).collect();
            }
            let layout = Layout::nested(start, block, &dimensions).unwrap();
            (Some(layout), chosen)
        }
    }
}

/// Up to `most` ranges that cover `len` elements. Some may be empty.
fn draw_segments(rng: &mut Rng, len: usize, most: usize) -> Vec<Range<usize>> {
    let mut cuts: Vec<usize> = (0..rng.usize(..most)).map(|_| rng.usize(..=len)).collect();
    cuts.extend([0, len]);
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// Draws the accesses of one epoch, and applies them to the model.
fn draw_epoch<T: Number>(rng: &mut Rng, model: &mut [Vec<T>]) -> Vec<Step<T>> {
    use Atomic::{Add, And, CompareSwap, Max, Min, Or, Read, Swap, Xor};
    let (size, mut steps) = (model.len() as u32, Vec::new());
    let commutative = &[Add, Min, Max, And, Or, Xor][..if T::IS_FLOAT { 3 } else { 6 }];
    for (rank, part) in (0..).zip(model) {
        for segment in draw_segments(rng, part.len(), 4) {
            let (owner, shared) = (rng.u32(..size), *rng.choice(commutative).unwrap());
            let (rule, cells) = (rng.u8(..4), &mut part[segment.clone()]);
            for turn in 0..[1, 1, 4, size][usize::from(rule)] {
                // A device takes a round trip for every few elements, so most atomics are short.
                let most = if rng.u8(..16) == 0 { 1100 } else { 5 };
                let skip = rng.usize(..=cells.len().min(2));
                let mut chosen: Vec<usize> = (skip..cells.len().min(most)).collect();
                let first = cells.get(skip).copied().unwrap_or_default();
                let any = [Read, Swap, CompareSwap(first), shared, shared][rng.usize(..5)];
                let (action, op, offset) = match rule {
                    0 | 1 => {
                        let layout;
                        (layout, chosen) = draw_layout(rng, cells.len());
                        match rule {
                            0 => (Action::Put(layout), Swap, 0),
                            _ => (Action::Get(layout), Read, 0),
                        }
                    }
                    2 if rng.bool() => (Action::GetAccumulate(any), any, skip),
                    2 => (Action::Accumulate(any), any, skip),
                    _ => (Action::Accumulate(shared), shared, skip),
                };
                let before: Vec<T> = chosen.iter().map(|_| T::draw(rng)).collect();
                let old: Vec<T> = chosen.iter().map(|&at| cells[at]).collect();
                for (&at, &operand) in chosen.iter().zip(&before) {
                    cells[at] = cells[at].combine(op, operand);
                }
                let fetches = matches!(action, Action::Get(_) | Action::GetAccumulate(_));
                steps.push(Step {
                    origin: if rule == 3 { turn } else { owner },
                    rank,
                    offset: segment.start + offset,
                    after: if fetches { old } else { before.clone() },
                    before,
                    action,
                    style: rng.u8(..4),
                });
            }
        }
    }
    steps
}

/// Calls the method that suits a step, given the names of the four.
macro_rules! access {
    ($on:expr, $step:expr, $at:expr, $source:expr, $sink:expr, $put:ident $get:ident $accumulate:ident $get_accumulate:ident) => {
        match &$step.action {
            Action::Put(None) => $on.$put($source, $at),
            Action::Put(Some(layout)) => $on.$put($source, layout.at($at)),
            Action::Get(None) => $on.$get($sink, $at),
            Action::Get(Some(layout)) => $on.$get($sink, layout.at($at)),
            Action::Accumulate(op) => $on.$accumulate(*op, $source, $at),
            Action::GetAccumulate(op) => $on.$get_accumulate(*op, $sink, $at),
        }
        .unwrap()
    };
}

/// Makes some accesses, and checks their buffers once each has completed locally.
fn run<'a, T: Number>(
    window: &Window<T>,
    bases: &[usize],
    steps: impl Iterator<Item = &'a Step<T>>,
) {
    let mut group: AccessGroup<'_, T, Vec<T>> = window.group().unwrap();
    let (mut requests, mut grouped) = (Vec::<(Request<Vec<T>>, _)>::new(), Vec::new());
    for step in steps {
        let at = Target::new(step.rank, bases[step.rank as usize] + step.offset);
        let mut buffer = step.before.clone();
        match step.style {
            0 => {
                access!(window, step, at, &buffer, &mut buffer, put get accumulate get_accumulate);
                assert_eq!(buffer, step.after);
            }
            1 => {
                let spread =
                    |values: &[T]| values.iter().flat_map(|&v| [T::default(), v]).collect();
                let odd = Layout::strided(1, buffer.len(), 1, 2).unwrap();
                let mut view = odd.of::<Vec<T>>(spread(&buffer));
                access!(window, step, at, &view, &mut view, put get accumulate get_accumulate);
                assert_eq!(view.into_inner(), spread(&step.after));
            }
            2 => {
                let request = access!(window, step, at, buffer, buffer, iput iget iaccumulate iget_accumulate);
                requests.push((request, &step.after));
            }
            _ => {
                access!(group, step, at, buffer, buffer, put get accumulate get_accumulate);
                grouped.push(step.after.clone());
            }
        }
    }
    assert_eq!(group.into_requests().0.finish().unwrap().0, grouped);
    for (request, after) in requests {
        assert_eq!(request.finish().unwrap().0, *after);
    }
}

/// Opens a window of some kind, and gives the offset of each member's first element.
fn open<T: Number>(team: &Communicator, kind: u64, len: usize) -> (Window<T>, Vec<usize>) {
    let (own, mut bases) = (vec![T::default(); len], vec![0; team.size() as usize]);
    let window = match kind {
        0 => team.allocate_window(len),
        1 => team.register_window(own),
        _ => team.dynamic_window().inspect(|window| {
            // A spare region of a different length on each rank makes their offsets differ.
            (window.attach(vec![T::default(); 5000 * team.rank() as usize])).unwrap();
            let base = window.attach(own).unwrap();
            for rank in 0..team.size() {
                team.isend(vec![base], rank, 0).unwrap().detach();
            }
            for (rank, base) in (0..).zip(bases.chunks_mut(1)) {
                team.recv(base, rank, 0).unwrap();
            }
        }),
    };
    (window.unwrap(), bases)
}

fn program<T: Number>(team: &Communicator, seed: u64) {
    let (mut rng, own) = (Rng::with_seed(seed), team.rank());
    let draw_part = |_| vec![T::default(); [0, 1, 30, 600, 5000][rng.usize(..5)]];
    let mut model: Vec<Vec<T>> = (0..team.size()).map(draw_part).collect();
    let (window, bases) = open::<T>(team, seed % 3, model[own as usize].len());
    for epoch in 0..4 {
        let steps = draw_epoch(&mut rng, &mut model);
        let mine = || steps.iter().filter(|step| step.origin == own);
        let is_link = |from, to| steps.iter().any(|s| (s.origin, s.rank) == (from, to));
        let targets: Vec<u32> = (0..team.size()).filter(|&to| is_link(own, to)).collect();
        let origins: Vec<u32> = (0..team.size())
            .filter(|&from| is_link(from, own))
            .collect();
        match epoch {
            0 => {
                run(&window, &bases, mine());
                window.fence().unwrap();
            }
            1 => {
                let exposure = window.post(&origins).unwrap();
                let access = window.start(&targets).unwrap();
                run(&window, &bases, mine());
                access.complete().unwrap();
                exposure.wait().unwrap();
            }
            2 => {
                for &rank in &targets {
                    let lock = window.lock(rank, LockMode::Exclusive).unwrap();
                    run(&window, &bases, mine().filter(|step| step.rank == rank));
                    lock.unlock().unwrap();
                }
                team.barrier().unwrap();
            }
            _ => {
                let lock = window.lock_all().unwrap();
                run(&window, &bases, mine());
                drop(lock);
                team.barrier().unwrap();
            }
        }
        let mut part = vec![T::default(); model[own as usize].len()];
        window.read(bases[own as usize], &mut part).unwrap();
        assert!(part == model[own as usize], "seed {seed}, epoch {epoch}");
        team.barrier().unwrap();
    }
    window.close().unwrap();
}

/// Nine ranks run programs as one team, and as two teams of every smaller size.
fn programs_give_the_serial_result(worker: &Worker) {
    let world = worker.world();
    let fabric = taglane_tests::fabric().map(|fabric| format!("{:?}", fabric.settings()));
    let name = fabric.unwrap_or(net().name.into());
    let salt = (name.bytes()).fold(0u32, |sum, byte| sum.wrapping_mul(31) ^ u32::from(byte));
    let rounds = if net().transport == "sim" {
        0..1
    } else {
        seeds(1)
    };
    for (round, cut) in rounds.flat_map(|round| (0..5).map(move |cut| (round, cut))) {
        let colour = u32::from(world.rank() < cut);
        let team = world.split(Some(colour), 0).unwrap().unwrap();
        let seed = u64::from(salt) + 10 * round + u64::from(team.size());
        let programs = [
            program::<u64>,
            program::<i32>,
            program::<f64>,
            program::<i64>,
            program::<u32>,
            program::<f32>,
            program::<u64>,
        ];
        programs[seed as usize % programs.len()](&team, seed);
    }
}

on_every_transport!(job(9).with_seeds(4) => programs_give_the_serial_result);
on_transports!([sim ucx_tcp] job(9).with_seeds(2).with_hosts(3) =>
    on_three_hosts = programs_give_the_serial_result
);
on_transports!([loopback] job(1) => alone = |worker| {
    seeds(12).for_each(|seed| program::<i64>(worker.world(), seed));
});
