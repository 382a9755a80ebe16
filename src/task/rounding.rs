//! Telling how another program rounded its probabilities, and what their sum may then be.

/// No server that we know of keeps fewer.
const FEWEST_DECIMALS: u8 = 2;
/// Float32 arithmetic leaves a sum this far from 1.
pub(super) const SUM_SLACK: f64 = 2e-5;
/// A softmax in bfloat16 leaves a sum this far from 1.
pub(super) const REPLY_SUM_SLACK: f64 = 0.005;
/// A rounded value that went through a float32 is this close to its decimal.
const FLOAT32_STEP: f64 = 6e-8;
/// However many options there are, rounding explains no more than this.
const WIDEST_SUM_GAP: f64 = 0.25;

/// The decimals that all these were rounded to; `None` if they were not, or if they are too near 0 and 1 to tell.
pub fn decimals(probabilities: impl Iterator<Item = f64> + Clone) -> Option<u8> {
    let telling = probabilities.filter(|p| p.min(1.0 - p) > 10.0 * FLOAT32_STEP);
    telling.clone().next()?;
    (FEWEST_DECIMALS..=6).find(|&decimals| telling.clone().all(|p| (p - rounded(p, decimals)).abs() < FLOAT32_STEP))
}

pub fn rounded(probability: f64, decimals: u8) -> f64 {
    let scale = 10f64.powi(decimals.into());
    (probability * scale).round() / scale
}

/// The most that rounding can have moved one probability.
pub fn half_unit(decimals: Option<u8>) -> f64 {
    decimals.map_or(0.0, |decimals| 0.5 * 10f64.powi(-i32::from(decimals.max(FEWEST_DECIMALS))))
}

pub fn sum_is_one(probabilities: impl Iterator<Item = f64> + Clone, decimals: Option<u8>) -> bool {
    let allowed = (probabilities.clone().count() as f64 * half_unit(decimals)).min(WIDEST_SUM_GAP) + SUM_SLACK;
    sum_is_within(probabilities, allowed)
}

/// Another program's arithmetic is not ours to choose, so its reply is compared whatever its digits.
pub fn reply_sums_to_one(probabilities: impl Iterator<Item = f64> + Clone, decimals: Option<u8>) -> bool {
    sum_is_one(probabilities.clone(), decimals) || sum_is_within(probabilities, REPLY_SUM_SLACK)
}

/// For the likeliest few of many options.
pub fn is_part_of_one(probabilities: impl Iterator<Item = f64> + Clone, decimals: Option<u8>) -> bool {
    let (count, sum) = (probabilities.clone().count(), probabilities.clone().sum::<f64>());
    let allowed = (count as f64 * half_unit(decimals)).min(WIDEST_SUM_GAP) + REPLY_SUM_SLACK;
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
    fn rounding_is_told_from_the_values() {
        let told = |values: &[f64]| decimals(values.iter().copied());
        assert_eq!(told(&[0.5, 1.0 - 0.1234, 0.0]), Some(4));
        assert_eq!(told(&[0.1234_f32.into()]), Some(4));
        assert_eq!(told(&[0.5, 0.5]), Some(2));
        assert_eq!(told(&[0.123_456_789]), None);
        assert_eq!(told(&[3e-8, 1.0]), None);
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
