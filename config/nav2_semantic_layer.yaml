# Adds costs for people and for uncertain labels. It needs the semantic_segmentation_layer package.
# nav2.launch.py applies it with semantic_layer:=true. By hand, merge it after nav2.yaml.

local_costmap:
  local_costmap:
    ros__parameters:
      plugins: [camera_layer, semantic_layer, inflation_layer]
      semantic_layer:
        plugin: "semantic_segmentation_layer::SemanticSegmentationLayer"
        combination_method: 1
        observation_sources: camera
        camera:
          segmentation_topic: /uncertainty/navigation/mask
          confidence_topic: /uncertainty/segmentation/confidence
          labels_topic: /uncertainty/navigation/label_info
          pointcloud_topic: /uncertainty/navigation/points
          use_cost_selection: true
          max_obstacle_distance: 3.0
          tile_map_decay_time: 2.0
          # Base and maximum are equal, or low confidence would make a cell cheaper.
          class_types: [people, doubt, other]
          people:
            classes: [person, pedestrian, bicyclist]
            base_cost: 200
            max_cost: 200
          doubt:
            classes: [uncertain]
            base_cost: 220
            max_cost: 220
          # Only a named class can reset a cell. camera_layer marks the obstacles among these.
          other:
            base_cost: 0
            max_cost: 0
            classes: [
              wall, floor, cabinet, bed, chair, sofa, table, door, window, bookshelf, picture,
              counter, blinds, desk, shelves, curtain, dresser, pillow, mirror, floor_mat,
              clothes, ceiling, books, refrigerator, television, paper, towel, shower_curtain,
              box, whiteboard, night_stand, toilet, sink, lamp, bathtub, bag, other_structure,
              other_furniture, other_prop, sky, building, pole, road, pavement, tree, sign, fence,
              car]
