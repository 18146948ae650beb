"""`Predictor`: nnU-Net's predictor, which labels each slice once its last window has run."""

import copy
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from batchgenerators.dataloading.multi_threaded_augmenter import MultiThreadedAugmenter
from nnunetv2.configuration import default_num_processes
from nnunetv2.inference.data_iterators import PreprocessAdapterFromNpy
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.helpers import empty_cache
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from tqdm import tqdm

from torchdiet._torch_private.compiled import uncompiled
from torchdiet.integrations.nnunet import geometry
from torchdiet.integrations.nnunet.geometry import Properties
from torchdiet.patching import patched_attribute
from torchdiet.prediction.ensemble import Ensemble
from torchdiet.prediction.sliding import count_windows, labels_by_windows

Case = dict[str, Any]  # with the keys "data", "data_properties" and "ofile", as in nnU-Net


class Predictor(nnUNetPredictor):
    """`nnUNetPredictor` without a scan's logits. It has the same arguments, methods and files.

    The labels are the same, except where two classes tie to within nnU-Net's float16 rounding.
    For probabilities, a cascade's later stage, and plans with their own kind of resampling or of
    labels, it takes nnU-Net's path and prints why.
    """

    def predict_from_data_iterator(
        self,
        data_iterator: Iterable[Case],
        save_probabilities: bool = False,
        num_processes_segmentation_export: int = default_num_processes,
    ) -> list[Any]:
        """`predict_from_files` and `predict_from_list_of_npy_arrays` end here."""
        if self._takes_stock_path(save_probabilities):
            return super().predict_from_data_iterator(
                data_iterator, save_probabilities, num_processes_segmentation_export
            )
        results = self._predict_cases(data_iterator)
        if isinstance(data_iterator, MultiThreadedAugmenter):
            data_iterator._finish()
        return results

    def predict_single_npy_array(
        self,
        input_image: np.ndarray,
        image_properties: Properties,
        segmentation_previous_stage: np.ndarray | None = None,
        output_file_truncated: str | None = None,
        save_or_return_probabilities: bool = False,
    ) -> Any:
        """Preprocess and predict one scan."""
        case = input_image, image_properties, segmentation_previous_stage, output_file_truncated
        if self._takes_stock_path(save_or_return_probabilities):
            return super().predict_single_npy_array(*case, save_or_return_probabilities)
        cases = PreprocessAdapterFromNpy(
            [input_image],
            [segmentation_previous_stage],
            [image_properties],
            [output_file_truncated],
            self.plans_manager,
            self.dataset_json,
            self.configuration_manager,
            verbose=self.verbose,
        )
        return self._predict_cases([next(cases)])[0]

    def predict_from_files_sequential(
        self,
        list_of_lists_or_source_folder: str | list[list[str]],
        output_folder_or_list_of_truncated_output_files: str | list[str] | None,
        save_probabilities: bool = False,
        overwrite: bool = True,
        folder_with_segs_from_prev_stage: str | None = None,
    ) -> list[Any] | None:
        """`predict_from_files`, with no other process."""
        files = list_of_lists_or_source_folder, output_folder_or_list_of_truncated_output_files
        arguments = *files, save_probabilities, overwrite, folder_with_segs_from_prev_stage
        if self._takes_stock_path(save_probabilities):
            return super().predict_from_files_sequential(*arguments)
        # Given no cases, nnU-Net's method only writes the plans and its arguments to the folder.
        with patched_attribute(self, "_manage_input_and_output_lists", lambda *_: ([], [], [])):
            super().predict_from_files_sequential(*arguments)
        inputs, outputs, _ = self._manage_input_and_output_lists(*files, overwrite=overwrite)
        results = self._predict_cases(map(self._read_case, inputs, outputs or [None] * len(inputs)))
        return [labels for labels in results if labels is not None] if inputs else None

    def _read_case(self, files: list[str], output_file: str | None) -> Case:
        preprocessor = self.configuration_manager.preprocessor_class(verbose=self.verbose)
        data, _, properties = preprocessor.run_case(
            files, None, self.plans_manager, self.configuration_manager, self.dataset_json
        )
        return {"data": data, "data_properties": properties, "ofile": output_file}

    def _takes_stock_path(self, wants_probabilities: bool) -> bool:
        """Whether this prediction is left to nnU-Net. If so, the reason is printed."""
        if wants_probabilities:
            reason = "probabilities were asked for"
        elif self.configuration_manager.previous_stage_name is not None:
            reason = "this is a later stage of a cascade"
        elif not geometry.resamples_linearly(self.configuration_manager):
            reason = "the plans' resampling_fn_probabilities is not known to be linear"
        elif type(self.label_manager) is not LabelManager:
            reason = "the plans have a label_manager of their own"
        else:
            return False
        print(f"torchdiet takes nnU-Net's own path, which holds whole logits, because {reason}.")
        return True

    def _predict_cases(self, cases: Iterable[Case]) -> list[np.ndarray | None]:
        """Each case's labels, or None if they go to a file, which is written during the next."""
        ensemble, results = self._ensemble(), []
        writing: Future[None] | None = None
        with ThreadPoolExecutor(1) as writer, ensemble.evaluating():
            for case in cases:
                scan, properties, file = case["data"], case["data_properties"], case["ofile"]
                if isinstance(scan, str):  # a temporary file, which nnU-Net deletes too
                    scan = np.load(scan)
                    Path(case["data"]).unlink()
                print(f"Predicting {Path(file).name if file else 'a scan'} with torchdiet")
                labels = self._segment(ensemble, torch.as_tensor(scan), properties)
                if writing:
                    writing.result()
                writing = writer.submit(self._write, labels, properties, file) if file else None
                results.append(None if file else labels)
            if writing:
                writing.result()
        del ensemble
        empty_cache(self.device)
        return results

    def _ensemble(self) -> Ensemble:
        """Every fold has to see a window before its slices can be labelled, so each gets a copy."""
        network = uncompiled(self.network).to(self.device)
        folds = [network, *(copy.deepcopy(network) for _ in self.list_of_parameters[1:])]
        for fold, parameters in zip(folds, self.list_of_parameters, strict=True):
            fold.load_state_dict(parameters)
        mirror = self.allowed_mirroring_axes if self.use_mirroring else None
        return Ensemble(folds, mirror or ())

    def _segment(self, ensemble: Ensemble, scan: Tensor, properties: Properties) -> np.ndarray:
        labels = None
        if self.perform_everything_on_device:
            try:
                labels = self._labels(ensemble, scan.to(self.device), properties)
            except RuntimeError:  # cuDNN and cuBLAS report a full GPU with errors of their own
                print("The GPU may be out of memory, so the windows are now blended on the CPU.")
        if labels is None:
            labels = self._labels(ensemble, scan.cpu(), properties)
        if self.label_manager.has_regions:  # then the labels are still a mask for each region
            labels = self.label_manager.convert_probabilities_to_segmentation(labels)
        n_labels = len(self.label_manager.foreground_labels)
        return geometry.in_original_scan(labels, properties, self.plans_manager, n_labels)

    def _labels(self, ensemble: Ensemble, scan: Tensor, properties: Properties) -> np.ndarray:
        configuration, sides = self.configuration_manager, scan.shape[1:]
        patch, is_cuda = configuration.patch_size, self.device.type == "cuda"
        windows = geometry.windows_for(sides, patch, self.tile_step_size, self.use_gaussian)
        with (
            tqdm(total=count_windows(windows), disable=not self.allow_tqdm) as bar,
            torch.autocast("cuda" if is_cuda else "cpu", enabled=is_cuda),  # as in nnU-Net
        ):
            labels = labels_by_windows(
                ensemble,
                scan,
                windows,
                geometry.taps_for(sides, properties, self.plans_manager, configuration),
                "sigmoid" if self.label_manager.has_regions else "softmax",
                on_windows=bar.update,
                slicewise=len(patch) == 2,
            )
        return labels.cpu().numpy()

    def _write(self, labels: np.ndarray, properties: Properties, file: str) -> None:
        writer = self.plans_manager.image_reader_writer_class()
        writer.write_seg(labels, file + self.dataset_json["file_ending"], properties)
