//! The passes of ONNX Runtime's graph optimizer, by the names that turn them off.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The passes of versions 1.22 to 1.32. If one pass rewrites another's output, disabling either fixes the drift, so the
/// most specific rules come first. DivMulFusion only prepares a layer norm for fusion, so it follows that fusion.
const KNOWN: &str = "\
    GemmTransposeFusion GemmSumFusion EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout \
    ExpandElimination CastElimination CastChainElimination PreShapeNodeElimination NoopElimination \
    FuseReluClip NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion \
    LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite \
    SkipLayerNormFusion BiasSkipLayerNormFusion EmbedLayerNormFusion AttentionFusion GroupQueryAttentionFusion \
    GroupQueryAttentionPreNormFusion BiasGeluFusion FastGeluFusion QuickGeluFusion SwiGluFusion BiasSoftmaxFusion \
    BiasDropoutFusion MatMulScaleFusion MatmulTransposeFusion MatMulActivationFusion GemmActivationFusion \
    ConvActivationFusion ConvAddActivationFusion MatMulNBitsFusion MatMulNBitsMlpFusion MatMulNBitsQkvFusion \
    DQMatMulNBitsFusion DynamicQuantizeMatMulFusion MatMulIntegerToFloatFusion GatherSliceToSplitFusion \
    GatherToSliceFusion SliceConcatToSpaceToDepthFusion SimplifiedLayerNormFusion LayerNormFusionL1 LayerNormFusionL2 \
    GeluFusionL1 GeluFusionL2 MatMulAddFusion ReshapeFusion DivMulFusion \
    QDQSelectorActionTransformer QDQS8ToU8Transformer QDQPropagationTransformer QDQFinalCleanupTransformer \
    DoubleQDQPairsRemover WeightBiasQuantization WhereDummyDq FuseFp16InitializerToFp32NodeTransformer \
    NchwcTransformer NhwcTransformer TransposeOptimizer TransposeOptimizer_CPUExecutionProvider ConstantSharing \
    CommonSubexpressionElimination ConstantFolding Level2_RuleBasedTransformer Level1_RuleBasedTransformer";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Passes(pub Vec<String>);

impl Passes {
    pub fn known() -> impl Iterator<Item = String> {
        KNOWN.split_whitespace().map(str::to_owned)
    }

    /// ONNX Runtime's header documents commas as the separator, but its code splits on semicolons.
    pub fn session_option(&self) -> Option<(&'static str, String)> {
        (!self.0.is_empty()).then(|| ("optimization.disable_specified_optimizers", self.0.join(";")))
    }
}

impl FromStr for Passes {
    type Err = &'static str;

    /// Accepts any name, because later versions of ONNX Runtime add passes.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let names = text.split([',', ';']).filter(|&name| name != "none").map(str::to_owned);
        let is_name = |name: &String| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        Some(Self(names.collect())).filter(|it| it.0.iter().all(is_name)).ok_or("expected a list of names, or none")
    }
}

impl fmt::Display for Passes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&if self.0.is_empty() { "none".to_owned() } else { self.0.join(",") })
    }
}
