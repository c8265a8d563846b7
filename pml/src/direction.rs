//! The directions in which a halo plan has neighbours. The plan and the stall report share them.

/// A plan has at most this many split axes.
pub const SPLIT_AXES: usize = 4;

/// A step of -1, 0 or 1 along each split axis, or one of the two ends of a mesh's pair of ranks.
///
/// The steps are the digits of a number in balanced ternary. The byte holds that number's
/// magnitude less one, and then its sign, so opposite directions differ in the last bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direction(pub u8);

impl Direction {
    /// How many directions are steps.
    pub const COUNT: usize = 3usize.pow(SPLIT_AXES as u32) - 1;

    /// Gives `None` if every step is zero, or one is more than a step.
    pub fn of(steps: &[i8]) -> Option<Self> {
        if steps.len() > SPLIT_AXES || steps.iter().any(|step| !(-1..=1).contains(step)) {
            return None;
        }
        let number = steps.iter().rfold(0, |number, step| 3 * number + step);
        let magnitude = number.unsigned_abs().checked_sub(1)?;
        Some(Self(2 * magnitude + u8::from(number > 0)))
    }

    /// The direction from one rank of a mesh to another.
    pub fn between(own: u32, other: u32) -> Self {
        Self(Self::COUNT as u8 + u8::from(other > own))
    }

    /// Every direction along the first `axes` split axes.
    pub fn all(axes: usize) -> impl Iterator<Item = Self> {
        (0..3u8.pow(axes as u32) - 1).map(Self)
    }

    pub fn opposite(self) -> Self {
        Self(self.0 ^ 1)
    }

    /// They are all zero in a mesh.
    pub fn steps(self) -> [i8; SPLIT_AXES] {
        if usize::from(self.0) >= Self::COUNT {
            return [0; SPLIT_AXES];
        }
        let mut number = (self.0 / 2 + 1) as i8 * if self.0 & 1 == 1 { 1 } else { -1 };
        std::array::from_fn(|_| {
            let step = (number + 1).rem_euclid(3) - 1;
            number = (number - step) / 3;
            step
        })
    }

    /// The split axes that it steps along, each with the side: 0 for the lower and 1 for the higher.
    pub fn sides(self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        let steps = self.steps().into_iter().enumerate();
        steps.filter_map(|(axis, step)| (step != 0).then_some((axis, usize::from(step > 0))))
    }

    /// Such as "south-west". It is empty in a mesh.
    pub fn name(self) -> String {
        const SIDES: [[&str; 2]; SPLIT_AXES] = [
            ["west", "east"],
            ["south", "north"],
            ["bottom", "top"],
            ["past", "future"],
        ];
        let words = self.sides().rev().map(|(axis, side)| SIDES[axis][side]);
        Vec::from_iter(words).join("-")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_and_directions_correspond() {
        for direction in Direction::all(SPLIT_AXES) {
            let steps = direction.steps();
            assert_eq!(Direction::of(&steps), Some(direction));
            assert_eq!(direction.opposite().steps(), steps.map(|step| -step));
        }
        assert!(Direction::all(2).all(|direction| direction.steps()[2..] == [0, 0]));
        assert_eq!(Direction::of(&[-1, 1]).unwrap().name(), "north-west");
        assert_eq!([&[0, 0][..], &[2], &[1; 5]].map(Direction::of), [None; 3]);
    }
}
