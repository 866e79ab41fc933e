"""Trains a tiny model with the real nnU-Net and predicts with it, in a process of its own.

    nnunet_reference.py WORK STEPS    WORK/raw/Dataset001_Tiny holds the cases, in imagesTr and imagesTs

Leaves WORK/model and WORK/masks.
"""

import json
import os
import sys
from pathlib import Path


def main(work, steps):
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(work / name)
    os.environ |= {"nnUNet_n_proc_DA": "1", "nnUNet_compile": "f"}

    import numpy as np
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([1], num_processes=1)
    planning.plan_experiments([1])
    plans_file = work / "preprocessed" / "Dataset001_Tiny" / "nnUNetPlans.json"
    plans = json.loads(plans_file.read_text())
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {"patch_size": [16, 24, 24], "batch_size": 2}
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": 3,
        "features_per_stage": [8, 16, 16],
        "kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]],
        "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]],
        "n_conv_per_stage": [2, 2, 2],
        "n_conv_per_stage_decoder": [2, 2],
    }
    plans_file.write_text(json.dumps(plans))
    planning.preprocess([1], configurations=["3d_fullres"], num_processes=[1])

    os.environ |= {"nnUNet_n_proc_DA": "0"}  # augment in this process
    cpu = torch.device("cpu")
    torch.manual_seed(0)
    np.random.seed(0)
    trainer = get_trainer_from_args("1", "3d_fullres", "all", device=cpu)
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, steps, 1
    trainer.oversample_foreground_percent = 1
    trainer.run_training()

    predictor = nnUNetPredictor(device=cpu, perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, ["all"])
    images, reader = work / "raw" / "Dataset001_Tiny" / "imagesTs", SimpleITKIO()
    (work / "masks").mkdir()
    for first in images.glob("*_0000.nii.gz"):
        name = first.name.removesuffix("_0000.nii.gz")
        voxels, properties = reader.read_images(sorted(map(str, images.glob(f"{name}_*"))))
        mask = predictor.predict_single_npy_array(voxels, properties)
        reader.write_seg(mask, str(work / "masks" / f"{name}.nii.gz"), properties)
    (work / "model").symlink_to(trainer.output_folder_base)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
