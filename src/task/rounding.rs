//! Detects how another program rounded its probabilities, and how far from 1 their sum may then be.

/// No known server rounds to fewer decimals.
const MIN_DECIMALS: u8 = 2;
/// Float32 arithmetic can leave a sum this far from 1.
pub(super) const SUM_SLACK: f64 = 2e-5;
/// A softmax in bfloat16 can leave a sum this far from 1.
pub(super) const REPLY_SUM_SLACK: f64 = 0.005;
/// A rounded value that was stored as a float32 is within this distance of its decimal.
const FLOAT32_STEP: f64 = 6e-8;
/// Rounding never excuses a larger gap, however many options there are.
const MAX_SUM_GAP: f64 = 0.25;

/// How many decimals the values were rounded to. `None` if they are unrounded, or too near 0 and 1 to show it.
pub fn decimals(probabilities: impl Iterator<Item = f64> + Clone) -> Option<u8> {
    let usable = probabilities.filter(|p| p.min(1.0 - p) > 10.0 * FLOAT32_STEP);
    usable.clone().next()?;
    (MIN_DECIMALS..=6).find(|&decimals| usable.clone().all(|p| (p - rounded(p, decimals)).abs() < FLOAT32_STEP))
}

pub fn rounded(probability: f64, decimals: u8) -> f64 {
    let scale = 10f64.powi(decimals.into());
    (probability * scale).round() / scale
}

/// The most that rounding can have moved one probability.
pub fn half_unit(decimals: Option<u8>) -> f64 {
    decimals.map_or(0.0, |decimals| 0.5 * 10f64.powi(-i32::from(decimals.max(MIN_DECIMALS))))
}

pub fn sum_is_one(probabilities: impl Iterator<Item = f64> + Clone, decimals: Option<u8>) -> bool {
    let allowed = (probabilities.clone().count() as f64 * half_unit(decimals)).min(MAX_SUM_GAP) + SUM_SLACK;
    sum_is_within(probabilities, allowed)
}

/// Another program may compute in reduced precision, so its sum gets more slack even if it is unrounded.
pub fn reply_sums_to_one(probabilities: impl Iterator<Item = f64> + Clone, decimals: Option<u8>) -> bool {
    sum_is_one(probabilities.clone(), decimals) || sum_is_within(probabilities, REPLY_SUM_SLACK)
}

/// For a top-k list, which may sum to less than 1.
pub fn is_part_of_one(probabilities: impl Iterator<Item = f64> + Clone, decimals: Option<u8>) -> bool {
    let (count, sum) = (probabilities.clone().count(), probabilities.clone().sum::<f64>());
    let allowed = (count as f64 * half_unit(decimals)).min(MAX_SUM_GAP) + REPLY_SUM_SLACK;
    probabilities.clone().all(|p| p >= 0.0) && sum > 0.0 && sum <= 1.0 + allowed
}

fn sum_is_within(probabilities: impl Iterator<Item = f64> + Clone, allowed: f64) -> bool {
    let in_range = probabilities.clone().all(|p| (-SUM_SLACK..=1.0 + SUM_SLACK).contains(&p));
    in_range && (probabilities.sum::<f64>() - 1.0).abs() <= allowed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_inferred_from_the_values() {
        let inferred = |values: &[f64]| decimals(values.iter().copied());
        assert_eq!(inferred(&[0.5, 1.0 - 0.1234, 0.0]), Some(4));
        assert_eq!(inferred(&[0.1234_f32.into()]), Some(4));
        assert_eq!(inferred(&[0.5, 0.5]), Some(2));
        assert_eq!(inferred(&[0.123_456_789]), None);
        assert_eq!(inferred(&[3e-8, 1.0]), None);
    }

    #[test]
    fn rounding_explains_a_short_sum_but_not_an_empty_one() {
        assert!(sum_is_one([0.024; 40].into_iter(), Some(2)));
        assert!(!sum_is_one([0.024; 40].into_iter(), Some(4)));
        assert!(!sum_is_one([0.0; 255].into_iter(), Some(2)));
        assert!(!sum_is_one([1.5, -0.5].into_iter(), None));
        assert!(!sum_is_one([f64::NAN, 1.0].into_iter(), None));
    }
}
