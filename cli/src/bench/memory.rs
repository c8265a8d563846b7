//! The cases on lanes, windows and halo plans.

use taglane::{Grid, Target, start_all, wait_all};

use super::case::{Case, pair};
use super::stage::{Result, Stage, check, pages, stamp};

const fn lane_case<const BYTES: usize, const REPEATS: usize>(name: &'static str) -> Case {
    pair(name, "one-way trip", Some(BYTES), |stage| {
        lane(stage, BYTES, REPEATS)
    })
}

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    lane_case::<8, 20000>("lane-8"),
    lane_case::<4096, 3000>("lane-4k"),
    lane_case::<65536, 400>("lane-64k"),
    lane_case::<{ 1 << 20 }, 30>("lane-1m"),
    pair("notify-8", "one-way trip", Some(8), notify),
    pair("halo-plan", "exchange of 5 fields", None, halo_plan),
    pair("halo-sendrecv", "exchange of 5 fields", None, halo_sendrecv),
];

fn lane(stage: &mut Stage<'_>, bytes: usize, repeats: usize) -> Result<f64> {
    let (rank, peer, words, mut serial) = (stage.rank, stage.peer, bytes / 8, 0);
    let mut lane = stage.world.lane(1, words).to(peer).from(peer).open()?;
    let time = stage.measure(|| {
        for sender in (0..2 * repeats as u32).map(|trip| trip % 2) {
            serial += 1;
            if rank == sender {
                stamp(lane.acquire()?, serial);
                lane.publish(words)?;
            } else {
                check(lane.receive()?, serial)?;
                lane.release()?;
            }
        }
        Ok(2 * repeats)
    })?;
    lane.close()?;
    Ok(time)
}

fn notify(stage: &mut Stage<'_>) -> Result<f64> {
    const TRIPS: u32 = 40000;
    let (rank, peer, mut serial) = (stage.rank, stage.peer, 0);
    let window = stage.world.allocate_window::<u64>(1)?;
    let mut arrival = window.notification(peer, 1, 1)?;
    let time = stage.measure(|| {
        for sender in (0..TRIPS).map(|trip| trip % 2) {
            serial += 1;
            if rank == sender {
                window.put(&[serial], Target::new(peer, 0).notify(1))?;
            } else {
                let mut word = [0];
                arrival.start()?;
                arrival.wait()?;
                window.read(0, &mut word)?;
                check(&word, serial)?;
            }
        }
        Ok(TRIPS as usize)
    })?;
    window.close()?;
    Ok(time)
}

// SCALE-RM's tutorial case: fields of 40 x 49 x 49 with their halo. Two ranks lie side by side in
// i, and the domain is periodic both ways. Cells are words, as wide as its f64.
const FIELDS: usize = 5;
const LEVELS: usize = 40;
const INTERIOR: usize = 45;
const HALO: usize = 2;
const SIDE: usize = INTERIOR + 2 * HALO;
const EXCHANGES: usize = 100;

/// Some columns of some rows: the first of each, and how many.
#[derive(Clone, Copy)]
struct Patch {
    i: (usize, usize),
    j: (usize, usize),
}

const WHOLE: (usize, usize) = (0, SIDE);
const INNER: (usize, usize) = (HALO, INTERIOR);
/// The low and high edges of the interior, and the halos that they fill.
const EDGES: [(usize, usize); 2] = [(HALO, HALO), (INTERIOR, HALO)];
const RIMS: [(usize, usize); 2] = [(HALO + INTERIOR, HALO), (0, HALO)];

impl Patch {
    /// The faces in i, and then those in j. Those span `width`.
    fn faces(spans: [(usize, usize); 2], width: (usize, usize)) -> [Self; 4] {
        let [west, east] = spans.map(|i| Self { i, j: INNER });
        let [south, north] = spans.map(|j| Self { i: width, j });
        [west, east, south, north]
    }

    fn row_len(self) -> usize {
        self.i.1 * LEVELS
    }

    fn rows(self) -> impl Iterator<Item = std::ops::Range<usize>> {
        let starts = (self.j.0..self.j.0 + self.j.1).map(move |j| (j * SIDE + self.i.0) * LEVELS);
        starts.map(move |start| start..start + self.row_len())
    }
}

fn stamp_edges(field: &mut [u64], value: u64) {
    for row in Patch::faces(EDGES, INNER).into_iter().flat_map(Patch::rows) {
        stamp(&mut field[row], value);
    }
}

fn check_halo(field: &[u64], value: u64) -> Result<()> {
    let mut rows = Patch::faces(RIMS, WHOLE).into_iter().flat_map(Patch::rows);
    rows.try_for_each(|row| check(&field[row], value))
}

fn halo_plan(stage: &mut Stage<'_>) -> Result<f64> {
    let grid = Grid::new(LEVELS, [INTERIOR; 2], [HALO; 2])
        .west_east(stage.peer, stage.peer)
        .south_north(stage.rank, stage.rank)
        .corners(true);
    let mut builder = stage.world.halo_plan(1, grid)?;
    let fields = (0..FIELDS).map(|_| builder.allocate::<u64>());
    let fields = fields.collect::<taglane::Result<Vec<_>>>()?;
    let (mut plan, mut serial) = (builder.build()?, 0);
    let time = stage.measure(|| {
        for _ in 0..EXCHANGES {
            serial += FIELDS as u64;
            for (field, value) in fields.iter().zip(serial..) {
                stamp_edges(&mut field.cells_mut()?, value);
            }
            plan.exchange(..)?;
            for (field, value) in fields.iter().zip(serial..) {
                check_halo(&field.cells()?, value)?;
            }
        }
        Ok(EXCHANGES)
    })?;
    plan.close()?;
    Ok(time)
}

/// The same exchange as a user would write it: for each axis in turn, so that the second carries
/// the corners, pack each field's faces, start persistent requests, wait, and unpack.
fn halo_sendrecv(stage: &mut Stage<'_>) -> Result<f64> {
    let world = stage.world;
    let mut fields = [(); FIELDS].map(|()| pages(8 * LEVELS * SIDE * SIDE));
    let (edges, halos) = (Patch::faces(EDGES, WHOLE), Patch::faces(RIMS, WHOLE));
    let mut axes = Vec::new();
    for (axis, neighbour) in [stage.peer, stage.rank].into_iter().enumerate() {
        let face = edges[2 * axis];
        let buffer = || pages(8 * face.row_len() * face.j.1);
        let (mut receives, mut sends) = (Vec::new(), Vec::new());
        for tag in 1..=2 * FIELDS as i32 {
            receives.push(world.recv_init(buffer(), neighbour, tag)?);
            sends.push(world.send_init(buffer(), neighbour, tag)?);
        }
        axes.push((receives, sends));
    }
    let mut serial = 0;
    stage.measure(|| {
        for _ in 0..EXCHANGES {
            serial += FIELDS as u64;
            for (field, value) in fields.iter_mut().zip(serial..) {
                stamp_edges(field, value);
            }
            for (axis, (receives, sends)) in axes.iter_mut().enumerate() {
                start_all(receives)?;
                for (n, send) in sends.iter_mut().enumerate() {
                    let (field, edge) = (&fields[n / 2], edges[2 * axis + n % 2]);
                    let packed = send.buffer_mut()?.chunks_mut(edge.row_len());
                    (packed.zip(edge.rows())).for_each(|(to, row)| to.copy_from_slice(&field[row]));
                    send.start()?;
                }
                for (n, receive) in receives.iter().enumerate() {
                    receive.wait()?;
                    let (field, halo) = (&mut fields[n / 2], halos[2 * axis + n % 2]);
                    let packed = receive.buffer()?.chunks(halo.row_len());
                    (packed.zip(halo.rows()))
                        .for_each(|(from, row)| field[row].copy_from_slice(from));
                }
                wait_all(sends)?;
            }
            for (field, value) in fields.iter().zip(serial..) {
                check_halo(field, value)?;
            }
        }
        Ok(EXCHANGES)
    })
}
