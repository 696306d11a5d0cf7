"""Reservations, the journal, offers and NVML's errors."""

from agent.cuda.attempt import Attempt, CudaChild, Ending, cuda_child
from agent.gpus.change import NeedsRebootError, NothingChangedError, ResetError
from agent.gpus.journal import JournalEntry
from agent.gpus.reservation import Reservation
from agent.gpus.reset import Reset
from agent.nvml.session import GpuUnresponsiveError, StartError, blames_no_gpu
from agent.state.assignments import dra_assignments, wanted_assignments
from agent.state.offers import Offer, all_devices, read_selector, selected, single_strategy_flaw
from agent.state.plugins import Phase
from agent.state.vfio import chosen_for_vms
